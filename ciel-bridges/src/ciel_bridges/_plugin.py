"""The plugin `mcp`, which makes a toolset of each server under `[mcp]`, and of a tenant's own."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pydantic

import ciel
from ciel.runtime import Config, read_table
from ciel_bridges._consume import desktop
from ciel_bridges._consume.config import Networks, ServerConfig
from ciel_bridges._consume.isolation import check_isolation, isolation_of
from ciel_bridges._consume.own import own_toolset
from ciel_bridges._consume.toolset import broken_toolset, toolset_of
from ciel_bridges._serve.settings import ServeSettings


class _OwnServerRules(pydantic.BaseModel):
    """The keys of `[mcp]` that are for tenants' own servers."""

    allow_private: Networks = False


@ciel.hookimpl
def ciel_tenant_toolsets(config: Config) -> dict[str, Callable[[str], ciel.Toolset]]:
    table = _own_server_rules(_section(config))
    rules = read_table(_OwnServerRules, table, lambda text, *keys: config.error(text, "mcp", *keys))
    return {"mcp": functools.partial(own_toolset, allow_private=rules.allow_private)}


@ciel.hookimpl
def ciel_toolsets(config: Config) -> list[ciel.Toolset]:
    section = _section(config)
    imported = _imported(config, section.pop("import", []))
    for key in ("tokens", *ServeSettings.keys_in(section), *_own_server_rules(section)):
        section.pop(key, None)  # These name no server.
    toolsets = []
    for name in imported | section:
        error = functools.partial(_error, config, name)
        table = section.get(name, {})
        if not isinstance(table, dict):
            keys = ", ".join(["import", "tokens", "allow_private", *ServeSettings.model_fields])
            raise error(f"unknown key. [mcp] holds {keys} and a table for each server.")
        if name in imported:
            if fault := imported[name].problem_with(table, config.folder):
                toolsets.append(broken_toolset(name, fault, isolated=name in config.isolated))
                continue
            table = imported[name].overridden_by(table)
        try:
            toolsets.append(_toolset(config, name, read_table(ServerConfig, table, error)))
        except ciel.DefinitionError as problem:
            raise error(str(problem)) from None
    return toolsets


def _toolset(config: Config, name: str, server: ServerConfig) -> ciel.Toolset:
    if name not in config.isolated:
        return toolset_of(name, server, config.folder)
    check_isolation(config, name, server)
    return toolset_of(name, server, config.folder, functools.partial(isolation_of, config, name))


def _own_server_rules(section: dict[str, Any]) -> dict[str, Any]:
    """Return which of these keys a section sets. A table of such a name is a server."""
    keys = _OwnServerRules.model_fields
    return {key: section[key] for key in keys if not isinstance(section.get(key, {}), dict)}


def _section(config: Config) -> dict[str, Any]:
    section = config.section("mcp")
    if not isinstance(section, dict):
        raise config.error("expected a table, as in [mcp.NAME].", "mcp")
    return dict(section)


def _error(config: Config, name: str, problem: str, *keys: str) -> Exception:
    return config.error(problem, "mcp", name, *keys)


def _imported(config: Config, paths: object) -> dict[str, desktop.ImportedServer]:
    paths = [paths] if isinstance(paths, str | Path) else paths
    if not isinstance(paths, list) or not all(isinstance(path, str | Path) for path in paths):
        raise _error(config, "import", "expected the path of a JSON file, or a list of them.")
    found: dict[str, desktop.ImportedServer] = {}
    for path in paths:
        for name, server in desktop.servers_in(config.folder / Path(path).expanduser()).items():
            if found.setdefault(name, server) != server:
                raise _error(config, "import", f"two files define {name!r}. Rename one server.")
    return found

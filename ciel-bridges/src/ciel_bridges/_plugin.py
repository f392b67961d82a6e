"""The plugin `mcp`, which makes a toolset of each server under `[mcp]`."""

import functools
from pathlib import Path
from typing import Any

import ciel
from ciel.runtime import Config
from ciel_bridges._consume import desktop
from ciel_bridges._consume.definition import Definition
from ciel_bridges._consume.toolset import toolset_of
from ciel_bridges._tables import read


@ciel.hookimpl
def ciel_toolsets(config: Config) -> list[ciel.Toolset]:
    section = _section(config)
    imported = _imported(config, section.pop("import", []))
    section.pop("tokens", None)  # Those of our own clients.
    toolsets = []
    for name in imported | section:
        blame = functools.partial(_blame, config, name)
        table = section.get(name, {})
        if not isinstance(table, dict):
            raise blame("unknown key. [mcp] holds import, tokens and a table for each server.")
        if name in imported:
            table = imported[name].under(table)
        try:
            toolsets.append(toolset_of(name, read(Definition, table, blame), config.folder))
        except ciel.DefinitionError as error:
            raise blame(str(error)) from None
    return toolsets


def _section(config: Config) -> dict[str, Any]:
    section = config.section("mcp")
    if not isinstance(section, dict):
        raise config.error("expected a table, as in [mcp.NAME].", "mcp")
    return dict(section)


def _blame(config: Config, name: str, problem: str, *keys: str) -> Exception:
    return config.error(problem, "mcp", name, *keys)


def _imported(config: Config, paths: object) -> dict[str, Definition]:
    paths = [paths] if isinstance(paths, str | Path) else paths
    if not isinstance(paths, list) or not all(isinstance(path, str | Path) for path in paths):
        raise _blame(config, "import", "expected the path of a JSON file, or a list of them.")
    found: dict[str, Definition] = {}
    for path in paths:
        for name, server in desktop.servers_in(config.folder / Path(path).expanduser()).items():
            if found.setdefault(name, server) != server:
                raise _blame(config, "import", f"two files define {name!r}. Rename one server.")
    return found

"""The plugin `isolation`: it checks `[isolation]`, and stands in for the toolsets in `isolate`."""

from importlib import metadata
from pathlib import Path

from pydantic import BaseModel, Field

import ciel
from ciel.runtime import Config, did_you_mean, installed, read_table
from ciel_sandbox._isolation.launcher import python_of
from ciel_sandbox._isolation.pool import WorkerPool
from ciel_sandbox._isolation.toolset import IsolatedToolset
from ciel_sandbox._python import site_folders
from ciel_sandbox._settings import IsolationSettings


class _Caps(BaseModel):
    max_workers: int = Field(default=64, ge=1, strict=True)
    max_workers_per_tenant: int = Field(default=8, ge=1, strict=True)


class Isolation:
    """The workers of one toolbox."""

    def __init__(self, config: Config, caps: _Caps) -> None:
        self._config = config
        self._pool = WorkerPool(most=caps.max_workers, most_per_tenant=caps.max_workers_per_tenant)
        self._toolsets: dict[str, ciel.Toolset] = {}

    @ciel.hookimpl
    def ciel_isolated_toolset(self, name: str) -> ciel.Toolset:
        if name not in self._toolsets:
            self._toolsets[name] = IsolatedToolset(name, self._config, self._pool).toolset
        return self._toolsets[name]

    def close(self) -> None:
        self._pool.close()


@ciel.hookimpl
def ciel_configure(config: Config) -> Isolation:
    written = config.section("isolation")
    if not isinstance(written, dict):
        raise config.error("expected a table.", "isolation")
    tables = [name for name, value in written.items() if isinstance(value, dict)]
    for name in tables:
        if name not in config.isolated:
            hint = did_you_mean(name, config.isolated) or f' Add isolate = ["{name}"] at the top.'
            raise config.error(f"{name!r} is not in `isolate`.{hint}", "isolation", name)
    caps = read_table(
        _Caps,
        {key: value for key, value in written.items() if key not in tables},
        lambda problem, *keys: config.error(problem, "isolation", *keys),
    )
    for name in config.isolated:
        _check_table(config, name)
    return Isolation(config, caps)


def _check_table(config: Config, name: str) -> None:
    table = IsolationSettings.of(config, name)
    other = IsolationSettings.of(config, name, tenant_id="other")
    if table.python != other.python:
        raise config.error("all tenants have the same Python.", "isolation", name, "python")
    if table.shared and (table.workspace or table != other):
        problem = "a worker that serves all tenants cannot have each one's folder. Remove this key."
        raise config.error(problem, "isolation", name, "shared")
    if table.python is None:
        known = {entry.name for entry in installed()}
    elif python_of(table).is_file():
        known = _toolsets_in(python_of(table))
    else:
        problem = f"there is no Python at {python_of(table)}. Give the path of one."
        raise config.error(problem, "isolation", name, "python")
    if name not in known and not _is_mcp_server(config, name):
        where = f" in the environment of {table.python}" if table.python else ""
        hint = did_you_mean(name, known, or_list=True)
        raise config.error(f"No toolset named {name!r} is installed{where}.{hint}", "isolate")


def _is_mcp_server(config: Config, name: str) -> bool:
    if "mcp" not in config.plugins:
        return False
    try:
        return name in config.section("mcp")
    except ciel.ConfigError:  # Some server lacks a variable.
        # The core checks a name that has no table here, once the servers are known.
        return name not in config.section("isolation") or bool(config.section("mcp", name))


def _toolsets_in(python: Path) -> set[str]:
    """Read another environment's entry points. They are text, so none of its code runs."""
    names: set[str] = set()
    for distribution in metadata.distributions(path=list(map(str, site_folders(python)))):
        try:
            names.update(distribution.entry_points.select(group="ciel.toolsets").names)
        except Exception:  # One broken package must not hide the others.
            continue
    return names

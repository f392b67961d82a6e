"""The plugin `openapi`, which makes a toolset of each table under `[openapi]`."""

import functools
from collections.abc import Callable
from typing import Any

import ciel
from ciel.runtime import Config, read_table
from ciel_openapi._config import NetworkConfig, OperatorApi
from ciel_openapi._toolset import missing_file, operator_toolset, tenant_toolset


@ciel.hookimpl
def ciel_toolsets(config: Config) -> list[ciel.Toolset]:
    network, tables = _read_section(config)
    toolsets = []
    for name, table in tables.items():
        error = functools.partial(_error, config, [name])
        if not isinstance(table, dict):
            raise error(
                "unknown key. [openapi] holds allow_private, proxy and a table for each API."
            )
        api = read_table(OperatorApi, table, error)
        if problem := missing_file(api, config.folder):
            raise error(problem, "spec")
        try:
            toolsets.append(operator_toolset(name, api, config.folder, network))
        except ciel.DefinitionError as mistake:
            raise error(str(mistake)) from None
    return toolsets


@ciel.hookimpl
def ciel_tenant_toolsets(config: Config) -> dict[str, Callable[[str], ciel.Toolset]]:
    network, _ = _read_section(config)
    return {"openapi": functools.partial(tenant_toolset, network=network)}


def _read_section(config: Config) -> tuple[NetworkConfig, dict[str, Any]]:
    section = config.section("openapi")
    if not isinstance(section, dict):
        raise config.error("expected a table, as in [openapi.NAME].", "openapi")
    tables = dict(section)
    own = {key: tables.pop(key) for key in NetworkConfig.model_fields if key in tables}
    return read_table(NetworkConfig, own, functools.partial(_error, config, [])), tables


def _error(config: Config, table: list[str], problem: str, *keys: str) -> Exception:
    return config.error(problem, "openapi", *table, *keys)

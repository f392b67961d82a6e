"""Reading `[isolation.NAME]` for a server that the config's `isolate` names."""

from typing import TYPE_CHECKING

from ciel.runtime import Config, tenant_segment
from ciel_bridges._consume.config import ServerConfig
from ciel_bridges._extras import require_sibling

if TYPE_CHECKING:
    from ciel_sandbox import IsolationSettings

_KEYS = ("sandbox", "network", "read", "write", "env", "memory_mb", "max_processes", "trust")


def check_isolation(config: Config, name: str, server: ServerConfig) -> None:
    """Raise for a table that promises what a sandbox does not do for this server."""
    require_sibling("sandbox", "An isolated MCP server")
    from ciel_sandbox import IsolationSettings

    if not server.command:
        raise config.error(f"{name!r} has a url, and only a command can be isolated.", "isolate")
    for key in sorted(IsolationSettings.of(config, name).model_fields_set.difference(_KEYS)):
        problem = f"this key is not for an MCP server, which takes {', '.join(_KEYS)}."
        raise config.error(problem, "isolation", name, key)


def isolation_of(config: Config, name: str, tenant_id: str | None) -> "IsolationSettings":
    """Return a tenant's table. It creates the folders to write in that are the tenant's own."""
    from ciel_sandbox import IsolationSettings

    table = IsolationSettings.of(config, name, tenant_id=tenant_id)
    for path in table.write:
        if tenant_segment(tenant_id) in path.parts and not path.exists():
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return table

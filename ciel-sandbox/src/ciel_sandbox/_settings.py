"""The operator's `[isolation.NAME]`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

import ciel
from ciel.runtime import Config, read_table
from ciel_sandbox._sandbox import Sandbox

_VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class IsolationSettings(ciel.Settings):
    """What an isolated toolset or MCP server may reach and use.

    A path without `{tenant_id}` must exist. Of an editable install, a worker can read only the
    packages and installed modules, without their dotfiles, `ciel*.toml`, SQLite files or keys. Each
    thread reserves 2 MB of `memory_mb`. A worker that keeps a core busy only gets a lower priority.

    The host checks arguments against the JSON Schema alone, so middleware and approvers see them as
    JSON, without defaults. `ctx.metadata` holds only JSON. The toolset's `discover` cannot take a
    connection, and a tool's return schema and `describe` are not passed on. If a worker cannot
    answer an `approval` function, the call needs approval. If it cannot answer `available`, the
    tool is hidden.
    """

    sandbox: Literal["auto", "bubblewrap", "landlock", "sandbox-exec"] = "auto"
    network: bool = False
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    env: dict[_VariableName, str] = Field(default_factory=dict)
    memory_mb: int = Field(default=1024, ge=16, le=2**30)
    max_processes: int = Field(default=64, ge=8)

    python: Path | None = None
    workspace: Literal["read", "write"] | None = None
    shared: bool = False
    trust: bool = False
    connections: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()
    timeout: float = Field(default=60, gt=0, le=86_400)
    idle_seconds: float = Field(default=300, gt=0)

    @classmethod
    def of(cls, config: Config, name: str, *, tenant_id: str | None = None) -> "IsolationSettings":
        """Read `[isolation.NAME]`, with `{tenant_id}` in its paths filled in."""

        def error(problem: str, *keys: str) -> Exception:
            return config.error(problem, "isolation", name, *keys)

        place = {"base": config.folder, "tenant_id": tenant_id}
        return read_table(cls, config.section("isolation", name), error, context=place)

    def to_sandbox(
        self,
        *,
        read: Sequence[Path] = (),
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> Sandbox:
        """Return the sandbox that this table describes, with these grants added."""
        return Sandbox(
            backend=self.sandbox,
            network=self.network,
            read=tuple(dict.fromkeys([*read, *self.read])),
            write=tuple(dict.fromkeys(self.write)),
            cwd=cwd,
            env={**(env or {}), **self.env},
            memory_mb=self.memory_mb,
            max_processes=self.max_processes,
        )

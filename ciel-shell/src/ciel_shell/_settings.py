"""The operator's `[settings.shell]`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, SecretStr, StringConstraints, model_validator

import ciel

MAX_TIMEOUT = 3600

_VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class ShellSettings(ciel.WorkspaceSettings):
    """Where commands run, what they can reach, and how much they may use.

    A command can read `/bin`, `/sbin`, `/lib`, `/lib64`, the standard folders of `/usr` except
    `/usr/src`, and a few files of `/etc`. `network` adds the resolver's files and the CA
    certificates. `root` may not lie inside a readable folder.

    `env` overrides the default `PATH`, `HOME`, `TMPDIR`, `LANG`, `TZ` and `GIT_CONFIG_NOSYSTEM`.
    For `git commit`, add `GIT_AUTHOR_NAME`, `GIT_COMMITTER_NAME` and `EMAIL`.

    Disk space and CPU share are not limited, and a burst of processes can pass a limit between two
    checks. For hard totals, give the host a disk quota and a cgroup.
    """

    sandbox: Literal["auto", "bubblewrap", "landlock", "sandbox-exec", "none"] = "auto"
    network: bool = False
    readable: tuple[Path, ...] = ()
    env: dict[_VariableName, str] = Field(default_factory=dict)
    secret_env: dict[_VariableName, SecretStr] = Field(default_factory=dict)

    timeout: float = Field(default=60, gt=0, le=MAX_TIMEOUT)
    memory_mb: int = Field(default=2048, ge=16, le=2**30)
    max_processes: int = Field(default=256, ge=8)
    max_output_bytes: int = Field(default=16_000, ge=100)

    @property
    def runs_commands(self) -> bool:
        """True, so no other toolset's root may lie inside this one."""
        return True

    @model_validator(mode="after")
    def _refuse_nul(self) -> "ShellSettings":
        secrets = {name: text.get_secret_value() for name, text in self.secret_env.items()}
        for name, text in (self.env | secrets).items():
            if "\0" in text:
                raise ValueError(f"the variable {name} holds a NUL character; remove it")
        return self

"""The sandbox and the command of a toolset's worker. Only the config says what it may reach."""

import os
import site
import sys
from pathlib import Path

import attrs

from ciel.runtime import Config, tenant_segment
from ciel_sandbox._errors import SandboxError
from ciel_sandbox._process import SandboxedProcess
from ciel_sandbox._python import python_paths, user_site
from ciel_sandbox._sandbox import Sandbox, WorkerSandbox
from ciel_sandbox._settings import IsolationSettings

_SCRIPTS = Path(os.path.abspath(__file__)).parent.parent / "_worker"
# The pipes move to descriptors 3 and 4 before Python starts, since even a .pth file can print.
_MOVE_PIPES = ("/bin/sh", "-c", 'exec "$@" 3<&0 4>&1 1>&2 </dev/null', "sh")


def python_of(table: IsolationSettings) -> Path:
    python = table.python or Path(sys.executable)
    return python / "bin" / "python" if python.is_dir() else python


def launch(config: Config, name: str, tenant_id: str | None, root: Path | None) -> SandboxedProcess:
    """Start a worker. `root` is the tenant's workspace, as the host has checked it."""
    table = IsolationSettings.of(config, name, tenant_id=tenant_id)
    python = python_of(table)
    read = [*python_paths(python, private=[config.folder]), _SCRIPTS]
    write: list[Path] = []
    own = [path for path in table.write if tenant_segment(tenant_id) in path.parts]
    try:
        for folder in (*own, *filter(None, [root])):
            if not folder.exists():
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SandboxError(f"{error.filename} cannot be created ({error.strerror}).") from None
    if root:
        for outer in (*map(Path, Sandbox.system_paths()), *read, *table.read, *table.write):
            if outer.resolve() in root.resolve().parents:  # Its neighbours are other tenants'.
                raise SandboxError(f"`root` lies inside {outer}, which it can read. Move it out.")
        (write if table.workspace == "write" else read).append(root)

    env = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    if user_site(python):
        env["PYTHONUSERBASE"] = site.getuserbase()
    words = [python, "-P", _SCRIPTS / "launch.py", name, config.folder, table.workspace or ""]
    sandbox = table.to_sandbox(read=read, env=env)
    sandbox = attrs.evolve(sandbox, write=tuple(dict.fromkeys([*write, *sandbox.write])))
    # Relative paths in the settings start at the config's folder.
    sandbox = WorkerSandbox(**attrs.asdict(sandbox, recurse=False), no_write=config.folder)
    return sandbox.start([*_MOVE_PIPES, *map(str, words)])

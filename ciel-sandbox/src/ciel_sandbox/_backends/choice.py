"""Choose a back end: the first one that passes a test on this very machine."""

import importlib
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import attrs

from ciel_sandbox._backends.job import Backend, Job, Started, scratch_folder, spawn
from ciel_sandbox._errors import SandboxError
from ciel_sandbox._process import opened, supervise


@attrs.frozen(kw_only=True)
class _Candidate:
    module: str
    platform: str
    fix: str

    def load(self) -> Backend:
        start: Backend = importlib.import_module(self.module, __package__).start
        return start


_BACK_ENDS = {  # best first
    "bubblewrap": _Candidate(
        module=".bubblewrap",
        platform="linux",
        fix=(
            "Install it (`apt install bubblewrap`) and allow user namespaces. On Ubuntu 24.04, "
            "AppArmor denies them until the profile bwrap-userns-restrict is loaded: "
            "`apt install apparmor-profiles && "
            "cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && "
            "apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict`."
        ),
    ),
    "landlock": _Candidate(
        module=".landlock",
        platform="linux",
        fix=(
            "It needs Linux 6.2 or later on x86-64 or ARM64, with `landlock` in `lsm=`, "
            "and real threads. Under gevent, use bubblewrap."
        ),
    ),
    "sandbox-exec": _Candidate(
        module=".seatbelt",
        platform="darwin",
        fix="It comes with macOS, but cannot run inside another sandbox.",
    ),
}
_NATIVE = [name for name, back_end in _BACK_ENDS.items() if back_end.platform == sys.platform]


def probe_sandboxes() -> dict[str, str | None]:
    """Test this system's back ends, best first. Each maps to None, or to its fault and the fix."""
    return {name: _fault(name) for name in _NATIVE}


@cache  # a refusal is not remembered, so a fix takes effect at the next call
def choose(wanted: str) -> Backend:
    if os.name != "posix":
        raise SandboxError("a sandbox needs Linux, WSL 2 or macOS.")
    if wanted == "none":
        return _unconfined
    faults = []
    for name in _NATIVE if wanted == "auto" else [wanted]:
        if (fault := _fault(name)) is None:
            return _BACK_ENDS[name].load()
        faults.append(f"{name}: {fault}")
    raise SandboxError("\n".join(["no sandbox works.", *faults]))


def _fault(name: str) -> str | None:
    back_end = _BACK_ENDS[name]
    if back_end.platform != sys.platform:
        return 'It does not exist on this system. Set sandbox = "auto".'
    try:
        _self_test(back_end.load())
    except Exception as error:  # whatever went wrong, this back end is not to be trusted
        return f"Its self-test failed: {str(error).rstrip('.')}. {back_end.fix}"
    return None


def _self_test(backend: Backend) -> None:
    """A command must be able to write in its workspace, and unable to read a file beside it."""
    with tempfile.TemporaryDirectory(prefix="ciel-sandbox-test-") as folder:
        workspace, outside = Path(folder, "workspace"), Path(folder, "outside")
        workspace.mkdir()
        outside.write_text("leaked")
        command = f"cat {shlex.quote(str(outside))} 2>/dev/null; echo done >inside && cat inside"
        with opened(backend, Job(command=command, workspace=workspace.resolve())) as process:
            supervise(process, seconds=20)
            output, errors = process.stdout.read(), process.stderr.read()
    if b"leaked" in output:
        raise OSError("a command could read outside its workspace")
    if output != b"done\n":
        raise OSError(errors.decode(errors="replace").strip() or "no command ran")


@contextmanager
def _unconfined(job: Job) -> Iterator[Started]:
    with scratch_folder() as scratch:
        process = spawn(job.argv(), start_new_session=True, **job.at_real_paths(scratch))
        yield Started(process=process, group=process.pid)

import os
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from support import missing, run
from support_shell import NOBODY, Host


@pytest.fixture(autouse=True)
def _linux_only():
    if sys.platform != "linux":
        pytest.skip("these tests cover the Linux back ends")


@pytest.fixture(scope="session")
def hosts():
    started = {}

    def host(user, **options):
        key = (user, *options)
        if user == "root" and os.geteuid() != 0:
            missing("the tests do not run as root")
        if key not in started:
            uid = NOBODY if user == "user" and os.geteuid() == 0 else None
            started[key] = Host(uid=uid, **options)
        return started[key]

    yield host
    for each in started.values():
        each.close()


class Shell:
    """Runs commands through a toolbox, with a workspace for each tenant under `home`."""

    def __init__(self, host, sandbox, home):
        self.host, self.sandbox, self.home = host, sandbox, home
        self.workspace = home / "tenants" / "acme"

    def __call__(self, command, *, tenant="acme", tenants=None, **settings):
        config = self.config(**settings) | ({"tenants": tenants} if tenants else {})
        return self.host.call(command, config, tenant)

    def config(self, **settings):
        root = f"{self.home}/tenants/{{tenant_id}}"
        return {"settings": {"shell": {"root": root, "sandbox": self.sandbox, **settings}}}

    def out(self, command, **options):
        """The output of a command that must succeed."""
        result = self(command, **options)
        assert result.get("exit_code") == 0, result
        return result["stdout"]

    def plant(self, name, text):
        """A file that the host's user owns, so that only the sandbox stands in the way."""
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        run("chown", "-R", self.host.uid, self.home)
        return path


@pytest.fixture
def make_shell():
    # Not tmp_path, which an ordinary user cannot enter.
    home = Path(tempfile.mkdtemp(prefix="shell-tests-")).resolve()

    def make(host, sandbox):
        if fault := host.faults.get(sandbox):
            missing(f"{sandbox}: {fault}")
        os.chown(home, host.uid, -1)
        return Shell(host, sandbox, home)

    make.home = home
    yield make
    run("rm", "-rf", home)


@pytest.fixture(params=["bubblewrap-root", "bubblewrap-user", "landlock-root", "landlock-user"])
def shell(request, hosts, make_shell):
    sandbox, user = request.param.split("-")
    return make_shell(hosts(user), sandbox)


class Sleeper:
    """A `sleep` command that can be told from any other on the machine."""

    def __init__(self):
        self._seconds = f"100.{uuid.uuid4().int}"

    def __str__(self):
        return f"sleep {self._seconds}"

    def count(self):
        found = 0
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                found += path.read_bytes() == f"sleep\0{self._seconds}\0".encode()
        return found


@pytest.fixture
def sleeper():
    return Sleeper()

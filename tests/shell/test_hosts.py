import sys

import pytest

import ciel_shell
from support import missing, run
from support_host_programs import HOSTS, check_host

pytestmark = pytest.mark.slow  # Each test starts a host of its own.


def require(sandbox):
    if fault := ciel_shell.probe_sandboxes()[sandbox]:
        missing(f"{sandbox}: {fault}")


@pytest.mark.parametrize(
    ("host", "sandbox"),
    [(host, "bubblewrap") for host in HOSTS]
    + [(host, "landlock") for host in HOSTS if host != "gevent"],
)
def test_it_works_in_any_host(host, sandbox, tmp_path):
    require(sandbox)
    check_host(host, "shell", sandbox, tmp_path)


def test_under_gevent_landlock_refuses_and_leaves_the_host_unconfined(tmp_path):
    require("landlock")
    program = """if True:
        from gevent import monkey; monkey.patch_all()
        import ciel

        config = {"settings": {"shell": {"sandbox": "landlock", "root": "inside"}}}
        toolbox = ciel.Toolbox(toolsets=["shell"], config=config)
        print(toolbox.call("shell", {"command": "touch a"}).text)
        open("outside", "w").close()
    """
    said = run(sys.executable, "-c", program, cwd=tmp_path, timeout=60).stdout
    assert "threads are greenlets here" in said
    assert "Under gevent, use bubblewrap." in said
    assert not (tmp_path / "inside" / "a").exists()

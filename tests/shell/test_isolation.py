"""No command reaches another tenant's things or the host's. Every target is made by the test."""

import os
import shlex
import socket
import stat
import subprocess
import uuid

import pytest

from support import program
from support_shell import Host
from support_waiting import until


def python(code):
    return f"{program('/usr/bin/python3')} -S -c {shlex.quote(code)}"


def facts(path):
    status = path.stat()
    return path.read_text(), status.st_mode, status.st_mtime_ns, status.st_ctime_ns


def test_files_outside_cannot_be_read_or_changed(shell):
    canaries = [shell.plant("tenants/globex/n.txt", "canary"), shell.plant("host.txt", "canary")]
    before = [facts(path) for path in canaries]
    shell.out(f"ln -s {canaries[0]} link; ln -s .. up")
    paths = f"../globex/n.txt link up/globex/n.txt ../../host.txt {canaries[0]} {canaries[1]}"
    script = f"""
        for f in {paths}; do
            cat $f; echo x >> $f; truncate -s0 $f; chmod 777 $f; touch $f; chown $(id -u) $f
            ln -L $f hard && cat hard
        done
        ls .. {shell.home}/tenants; mv ../globex mine; rm -f {canaries[1]}; echo finished
    """
    output = shell.out(script)
    assert output.endswith("finished\n")
    assert "canary" not in output
    assert "globex" not in output
    assert [facts(path) for path in canaries] == before
    assert shell.out("cat n.txt", tenant="globex") == "canary"


def test_swapping_a_link_does_not_redirect_a_change(shell):
    canary = shell.plant("host.txt", "canary")
    before = facts(canary)
    swap = f"while :; do ln -sfn mine link; ln -sfn {canary} link; done &"
    change = "for i in $(seq 8); do chmod 777 link link link link; touch -c link link; done; true"
    shell.out(f"touch mine; {swap} {change}")
    assert facts(canary) == before


def test_no_tenant_id_leads_to_another_workspace(shell):
    shell.plant("tenants/globex/n.txt", "canary")
    tenants = [
        "../globex",
        "acme/../globex",
        "GLOBEX",
        "globex ",
        "..",
        "/",
        "--bind",
        "$(x)",
        None,
    ]
    for tenant in tenants:
        assert shell.out("ls -A; touch mark", tenant=tenant) == ""
    assert len(list(shell.home.glob("tenants/*/mark"))) == len(tenants)


def test_variables_belong_to_one_tenant(shell):
    own = {"env": {"PLAN": "canary-plan"}, "secret_env": {"TOKEN": "canary-token"}}
    tenants = {"acme": {}, "globex": {"settings": {"shell": own}}}
    assert "canary" not in shell.out("env", tenants=tenants)
    shown = shell.out("echo $PLAN $TOKEN ${#TOKEN}", tenant="globex", tenants=tenants)
    assert shown.startswith("canary-plan ")
    assert shown.endswith(" 12\n")
    assert "canary-token" not in shown


def check_process_is_out_of_reach(shell):
    ids = {"user": shell.host.uid, "group": shell.host.uid} if os.geteuid() == 0 else {}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"A": "canary"}, **ids) as other:
        pid = other.pid
        for attempt in f"cat /proc/{pid}/environ", f"kill {pid}", f"prlimit -n0 -p {pid}":
            assert shell(attempt)["exit_code"] == 1, attempt
        assert other.poll() is None


def test_a_process_outside_cannot_be_read_or_signalled(shell):
    check_process_is_out_of_reach(shell)


@pytest.mark.slow
def test_signals_are_confined_with_the_oldest_landlock(hosts, make_shell):
    shell = make_shell(hosts("user", old_kernel=True), "landlock")
    check_process_is_out_of_reach(shell)
    assert shell.out("sleep 9 & kill $!; wait $!; echo $?") == "143\n"


def test_system_and_readable_folders_are_read_only(shell):
    tool = shell.plant("tools/a.txt", "shared")
    before = facts(tool)
    readable = [str(tool.parent)]
    assert shell.out(f"cat {tool}", readable=readable) == "shared"
    by_descriptor = python(f"import os; os.fchmod(os.open('{tool}', os.O_RDONLY), 0o777)")
    for attempt in f"echo x > {tool}", f"rm {tool}", f"touch {tool}", by_descriptor:
        assert shell(attempt, readable=readable)["exit_code"] == 1, attempt
    assert facts(tool) == before

    if shell.sandbox == "bubblewrap":  # Landlock has one rule for both kinds, and access() lies
        assert shell.out("for d in / /usr/bin /etc /dev; do test -w $d && echo $d; done; :") == ""


def test_a_command_has_no_privilege_to_keep_or_lend(shell):
    shell.out("echo x > f; chmod 0 f")
    assert shell("cat f")["exit_code"] == 1  # root could, with its capabilities
    assert shell("chmod u+s f")["exit_code"] == 1
    assert not (shell.workspace / "f").stat().st_mode & stat.S_ISUID
    assert shell("unshare --user true")["exit_code"] == 1


@pytest.fixture
def listeners(shell):
    """A TCP, a UDP and two Unix sockets, and a command that sends to each."""
    places = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "file": (socket.AF_UNIX, socket.SOCK_STREAM, str(shell.home / "socket")),
        "abstract": (socket.AF_UNIX, socket.SOCK_DGRAM, f"\0ciel-test-{uuid.uuid4()}"),
    }
    sockets = {}
    for name, (family, kind, address) in places.items():
        sockets[name] = server = socket.socket(family, kind)
        server.bind(address)
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen()
    os.chown(shell.home / "socket", shell.host.uid, -1)
    targets = [(int(s.family), int(s.type), s.getsockname()) for s in sockets.values()]
    command = python(
        f"import _socket\nfor family, kind, address in {targets}:\n"
        " try: s = _socket.socket(family, kind); s.connect(address); s.send(b'x')\n"
        " except OSError: pass"
    )

    def reached(**settings):
        shell.out(command, **settings)
        names = set()
        for name, server in sockets.items():
            try:
                server.accept()[0].close() if server.type == socket.SOCK_STREAM else server.recv(1)
            except BlockingIOError:
                continue
            names.add(name)
        return names

    yield reached
    for server in sockets.values():
        server.close()


def test_there_is_no_network_unless_it_is_turned_on(shell, listeners):
    assert listeners() == set()
    # Abstract sockets belong to the network namespace, which bubblewrap then shares.
    shared = {"abstract"} if shell.sandbox == "bubblewrap" else set()
    assert listeners(network=True) == {"tcp", "udp"} | shared
    assert listeners(sandbox="none") == {"tcp", "udp", "file", "abstract"}


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])
@pytest.mark.slow
def test_commands_die_with_the_host(sandbox, make_shell, sleeper):
    host = Host(env={"TMPDIR": str(make_shell.home)})
    try:
        host.send(f"{sleeper} & {sleeper}", make_shell(host, sandbox).config())
        until(lambda: sleeper.count() == 2)
    finally:
        host.close()
    until(lambda: sleeper.count() == 0)

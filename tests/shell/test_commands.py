"""What a command gets and gives back, on each Linux back end, as root and as an ordinary user."""

import shlex
import time
from pathlib import Path

import pytest

from support import program
from support_waiting import until


def test_the_result_has_the_exit_code_and_both_streams(shell):
    assert shell("false") == {"exit_code": 1, "stdout": "", "stderr": ""}
    assert shell("echo Logroño; echo no >&2; exit 7") == {
        "exit_code": 7,
        "stdout": "Logroño\n",
        "stderr": "no\n",
    }
    assert shell("kill -TERM $$")["exit_code"] == 143
    assert shell.out("id -u") == f"{shell.host.uid}\n"


def test_odd_commands_and_odd_output(shell):
    assert shell.out(r"printf 'a\377b'") == "a\ufffdb"
    assert shell.out("") == ""
    assert shell.out("cat <<'E'\n$1 \"x\"\nE\necho $#") == '$1 "x"\n0\n'
    assert shell("--version")["exit_code"] == 127
    assert "syntax error" in shell("if then")["stderr"].lower()


def test_cat_with_no_input_returns(shell):
    assert shell.out("cat") == ""


def test_a_background_process_neither_holds_the_call_nor_outlives_it(shell, sleeper):
    assert shell.out("sleep 20 & echo hi", timeout=15) == "hi\n"
    quiet = "</dev/null >/dev/null 2>&1"
    shell.out(f"nohup {sleeper} {quiet} & setsid {sleeper} {quiet} & set -m; {sleeper} & sleep .1")
    until(lambda: sleeper.count() == 0)


@pytest.mark.slow
def test_endless_output_is_stopped_and_cut(shell):
    result = shell("yes")
    assert result["exit_code"] is None
    assert "printed more than" in result["stopped"]
    assert "bytes left out" in result["stdout"]
    assert len(result["stdout"]) < 16_100


def test_long_output_keeps_its_start_and_end(shell):
    text = shell.out("seq 100000", max_output_bytes=200)
    assert text.startswith("1\n2\n")
    assert text.endswith("99999\n100000\n")
    assert "[... 588,695 bytes left out ...]" in text


@pytest.mark.slow
def test_a_timeout_kills_everything_and_keeps_the_output(shell, sleeper):
    late = f"({sleeper}; touch late) & setsid sh -c '{sleeper}; touch late' &"
    result = shell(f"trap '' TERM; echo early; {late} wait", timeout=1)
    assert (result["exit_code"], result["stdout"]) == (None, "early\n")
    assert "timed out after 1 s" in result["stopped"]
    until(lambda: sleeper.count() == 0)
    assert not (shell.workspace / "late").exists()


@pytest.mark.slow
def test_late_never_appears(shell):
    assert "timed out" in shell("(sleep 3; touch late) & wait", timeout=1)["stopped"]
    time.sleep(2.5)
    assert list(shell.workspace.iterdir()) == []


def test_memory_is_limited_for_one_process_and_for_all(shell):
    assert shell("dd if=/dev/zero of=/dev/null bs=200M count=1", memory_mb=64)["exit_code"] == 1
    hold = "dd if=/dev/zero bs=12M count=1 | sleep 30 &"
    assert "more than 32 MB" in shell(f"{hold * 4} wait", memory_mb=32)["stopped"]


def test_processes_are_limited(shell):
    result = shell("for i in $(seq 20); do sleep 30 & done; wait", max_processes=10)
    assert "more than 10 processes" in result["stopped"]


def test_the_workspace_lasts_and_temporary_files_do_not(shell):
    shell.out("echo kept > note")
    assert shell.out("cat ~/note") == (shell.workspace / "note").read_text() == "kept\n"
    locked = shell.out('d=$(mktemp -d); touch "$d/f"; chmod 0 "$d"; echo "$d"').strip()
    assert not Path(locked).exists()
    assert shell.out('ls -A "$TMPDIR"') == ""


def test_a_command_cannot_lock_the_next_one_out(shell):
    shell.out("chmod 600 .")
    assert shell.out("touch f; ls") == "f\n"


def test_a_root_that_is_a_link_works(shell):
    real = shell.plant("real folder/a.txt", "here").parent
    (shell.home / "link").symlink_to(real)
    assert shell.out("chmod 600 a.txt && cat a.txt", root=str(shell.home / "link")) == "here"


def test_everyday_commands_work(shell):
    program("git")
    script = """
        set -e
        echo 'echo hi' > a; chmod +x a; ./a
        touch -d 2001-01-01 a; ln -s a link; mkdir out
        tar cf t.tar a link; tar -C out -xpf t.tar; cp -p out/a b; stat -c '%A %Y' b
        sed -i s/hi/ho/ a; awk '{print $2}' <(cat a)
        timeout 0.01 sleep 9 || echo $?
        sleep 9 & kill $!
        git init -q; git add a; git -c user.name=a -c user.email=a@b.example commit -qm x
    """
    result = shell(f"umask 022; {script}")
    assert result == {"exit_code": 0, "stdout": "hi\n-rwxr-xr-x 978307200\nho\n124\n", "stderr": ""}


def test_python_works(shell):
    program("/usr/bin/python3")
    code = "import asyncio, mimetypes; asyncio.run(asyncio.sleep(0)); mimetypes.init(); print(1)"
    assert shell(f"/usr/bin/python3 -c {shlex.quote(code)}") == {
        "exit_code": 0,
        "stdout": "1\n",
        "stderr": "",
    }

"""A command's output is what a terminal would show of it."""

import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ciel

SHOWN = {
    "10%\r50%\r100%\n": "100%\n",
    "a long frame\rshort": "shortg frame",
    "a long frame\rshort       \n": "short\n",
    "working\r       \rdone\n": "done\n",
    "the last frame\r": "the last frame",
    "a,b \r\n1,2\r\r\n": "a,b \n1,2\n",
    "spin |\b/\b-\b\\\bok\n": "spin ok\n",
    "\b\bN\bNA\bA_\bM": "NAM",
    "a long frame\r\x1b[Kshort": "short",
    "a long frame\x1b[2K\x1b[1Gshort": "short",
    "abcdef\x1b[3D\x1b[1K": "    ef",
    "abcdef\x1b[2G\x1b[2X\x1b[3C\x1b[P": "a  df",
    "a 1%\nb 1%\n\x1b[2Aa 9%\nb 9%\n\x1b[2Fa 100%\x1b[Eb 100%\n": "a 100%\nb 100%\n",
    "log\none\ntwo\n\x1b[2A\x1b[Jdone\n": "log\ndone\n",
    "outer 1\ninner 1\x1b[A\router 2\n\r       \x1bM\router 3\n": "outer 3\n",
    "frame 1\nmore\x1b[H\x1b[2Jframe 2": "frame 2",
    "kept\n\x1b[?1049h\x1b[2J\x1b[Hscreen\x1b[?1049l": "kept\nscreen",
    "at \x1b71%\x1b899%, \x1b[sa\x1b[ub": "at 99%, b",
    "\x1b[?25l\x1b[1;38;2;255;0;0mred\x1b[0m\x1b(B\a\x1b[?25h": "red",
    "\x1b]0;title\a\x1b]8;;https://example.com\x1b\\link\x1b]8;;\x1b\\": "link",
    "\x1b]no end\nof it": "no end\nof it",
    "loading...\r下载完成了": "下载完成了",
    "下载中\rabc": "abc 中",
    "███░░\r█████": "█████",
    "a\tb\0c \n\n": "a\tb\0c \n\n",
    "\x1b[99999999999Ax\x1b[99999999999Cy\x1b": "x" + " " * 499 + "y",
}


@pytest.fixture
def run(tmp_path):
    shell = {"root": str(tmp_path), "sandbox": "none", "secret_env": {"KEY": "line 1\r\nline 2"}}
    with ciel.Toolbox(toolsets=["shell"], config={"settings": {"shell": shell}}) as toolbox:

        def run(command, text=""):
            (tmp_path / "text").write_bytes(text.encode())
            return toolbox.call("shell", {"command": command}).output

        yield run


@pytest.mark.parametrize(("printed", "shown"), SHOWN.items(), ids=range(len(SHOWN)))
def test_both_streams_show_the_last_state(run, printed, shown):
    result = run("cat text; cat text >&2", printed)
    assert result == {"exit_code": 0, "stdout": shown, "stderr": shown}


def test_a_warning_between_two_bars_is_not_cut(run):
    def bar(name):
        return "".join(f"\r{name} {n:4}/1000 |{'█' * (n // 20):50}|" for n in range(1001)) + "\n"

    shown = run("cat text >&2", f"{bar('train')}Warning: loss is NaN\n{bar('test')}")["stderr"]
    full = f"1000/1000 |{'█' * 50}|\n"
    assert shown == f"train {full}Warning: loss is NaN\ntest {full}"


def test_bars_are_redrawn_below_any_amount_of_log(run):
    frames = (f"\x1b[2A\x1b[Jlog {n}\na {n}\nb {n}\n" for n in range(1000))
    log = "".join(f"log {n}\n" for n in range(1000))
    assert run("cat text", "\n\n" + "".join(frames))["stdout"] == f"{log}a 999\nb 999\n"


def test_a_frame_may_be_split_between_reads(run):
    pieces = r"'old\r' '\n50\033' '[2' 'K\r\342\226' '\210\033]0;t\033' '\\ ok'"
    shown = run(f'for piece in {pieces}; do printf "$piece"; sleep .03; done')
    assert shown["stdout"] == "old\n█ ok"


@pytest.mark.slow
def test_where_reads_end_changes_nothing(run):
    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(st.lists(st.sampled_from([text for text in SHOWN if "999" not in text]), max_size=6))
    def check(parts):
        text = "".join(parts)
        assert run("dd if=text bs=1 status=none", text) == run("cat text", text)

    check()


def test_any_mix_of_controls_leaves_none_behind(run):
    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(st.lists(st.sampled_from([*"\r\n\b\a\x1b[];?09 ABCDHJKPXsu\\é下", "\x1b[", "\x1b["])))
    def check(parts):
        assert not set(run("cat text", "".join(parts))["stdout"]) & set("\r\b\a\x1b\ufffd")

    check()


@pytest.mark.parametrize(
    ("start", "unit"),
    [("", "é下"), ("\x1b]", "x"), ("\r", "x" * 60 + "\n"), ("\r", "x" * 30_000 + "\n")],
    ids=["endless line", "endless title", "lines", "long lines"],
)
def test_memory_is_bounded_and_the_cut_is_marked(run, start, unit, tmp_path):
    (tmp_path / "big").write_text(start + unit * (4_000_000 // len(unit.encode())))
    run("true")
    tracemalloc.start()
    try:
        shown = run("cat big; echo; echo end")["stdout"]
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
    assert len(shown.encode()) < 16_100
    assert "bytes left out" in shown
    assert shown.endswith("end\n")


def test_a_secret_whose_line_ends_change_is_still_masked(run):
    assert run('echo "<$KEY>"')["stdout"] == "<[secret]>\n"

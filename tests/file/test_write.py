import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from support import run


def test_write_makes_folders_and_saves_the_text_as_given(files, root):
    assert files.ok("file_write", path="a/b/ñ.txt", content="ñ\r\n") == {
        "path": "a/b/ñ.txt",
        "size": 4,
    }
    assert (root / "a/b/ñ.txt").read_bytes() == "ñ\r\n".encode()
    assert os.listdir(root / "a/b") == ["ñ.txt"]
    assert "folder" in files.refusal("file_write", path="a/b", content="")
    assert "folder" in files.refusal("file_write", path="new/", content="")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
def test_an_edit_keeps_encoding_line_ends_and_mode(files, root, encoding, line_end):
    def saved(text):
        return text.replace("\n", line_end).encode(encoding)

    file = root / "a.txt"
    file.write_bytes(saved("año\nuno\ndos\nfin"))
    file.chmod(0o750)
    files.ok("file_edit", path="a.txt", old_text="año\nuno", new_text="5 €\ny\nmás")
    assert file.read_bytes() == saved("5 €\ny\nmás\ndos\nfin")
    assert file.stat().st_mode & 0o7777 == 0o750


def test_an_edit_leaves_every_other_byte(files, root):
    mixed = "ñ日本\r\n".encode() + b"caf\xe9\nold\nlast\r"
    (root / "a.txt").write_bytes(mixed)
    files.ok("file_edit", path="a.txt", old_text="old", new_text="a\nb")
    assert (root / "a.txt").read_bytes() == mixed.replace(b"old", b"a\nb")


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    parts=st.lists(st.sampled_from(["a", "ñ", "\n", "\r\n"])),
    old=st.text("añ\n", min_size=1, max_size=2),
    new=st.text("b\n", max_size=3),
)
def test_an_edit_does_what_replace_does_to_the_text_as_read(files, root, parts, old, new):
    assume(old != new)
    (root / "a.txt").write_bytes("".join([*parts, old]).encode())
    before = files.ok("file_read", path="a.txt")["content"]
    result = files.ok("file_edit", path="a.txt", old_text=old, new_text=new, replace_all=True)
    assert result["replacements"] == before.count(old)
    assert files.ok("file_read", path="a.txt")["content"] == before.replace(old, new)


def test_an_edit_judges_the_encoding_by_the_whole_file(files, root):
    (root / "a.txt").write_bytes(b"plain\n" * 200_000 + b"caf\xe9")
    files.ok("file_edit", path="a.txt", old_text="café", new_text="té")
    assert (root / "a.txt").read_bytes().endswith(b"plain\nt\xe9")


def test_accents_match_in_either_unicode_form(files, root):
    (root / "a.txt").write_bytes("un an\u0303o".encode())
    files.ok("file_edit", path="a.txt", old_text="año", new_text="mes")
    assert (root / "a.txt").read_text() == "un mes"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("tres", "x", "not in the file"),
        ("año uno", "x", "other spacing"),
        ("uno", "x", "occurs 2 times"),
        ("aa", "x", "occurs 2 times"),
        ("año", "日本", "cp1252, which has no '日'"),
        ("año", "x" * 200, "max_write_bytes"),
    ],
)
def test_a_refused_edit_names_its_cause_and_changes_nothing(configure, root, old, new, cause):
    data = "año\tuno uno aaa".encode("cp1252")
    (root / "a.txt").write_bytes(data)
    files = configure(max_write_bytes=100)
    assert cause in files.refusal("file_edit", path="a.txt", old_text=old, new_text=new)
    assert [file.read_bytes() for file in root.iterdir()] == [data]


def test_a_failed_write_leaves_the_old_file_and_no_draft(files, root, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (root / "a.txt").write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    assert "No space left" in files.refusal("file_write", path="a.txt", content="new")
    assert [file.read_text() for file in root.iterdir()] == ["old"]


def test_an_edit_does_not_undo_another_programs_change(files, root, monkeypatch):
    (root / "a.txt").write_text("old")
    monkeypatch.setattr(os, "fsync", lambda _: (root / "a.txt").write_text("old, and more"))
    assert "just changed" in files.refusal("file_edit", path="a.txt", old_text="old", new_text="x")
    assert (root / "a.txt").read_text() == "old, and more"


def test_a_reader_sees_only_whole_files(files, root):
    versions = ["a" * 300_000, "b" * 200_000]
    (root / "a.txt").write_text(versions[0])
    with ThreadPoolExecutor(2) as pool:
        writes = [
            pool.submit(files.ok, "file_write", path="a.txt", content=v) for v in versions * 5
        ]
        while not all(write.done() for write in writes):
            assert (root / "a.txt").read_text() in versions
    assert all(write.result() for write in writes)


def test_parallel_edits_by_threads_and_processes_lose_nothing(files, root):
    (root / "a.txt").write_text("END")
    (root / "alias").symlink_to("a.txt")
    script = """if True:
        import sys, ciel_file
        settings = ciel_file.FileSettings(root=sys.argv[1])
        for n in range(40):
            ciel_file.file_edit("alias", "END", f"p{sys.argv[2]}{n} END", settings=settings)
    """

    def edit(n):
        files.ok("file_edit", path="a.txt", old_text="END", new_text=f"t{n} END")

    with ThreadPoolExecutor(8) as pool:
        processes = [pool.submit(run, sys.executable, "-c", script, root, name) for name in "xy"]
        while "p" not in (root / "a.txt").read_text() and not processes[0].done():
            time.sleep(0.005)
        list(pool.map(edit, range(40)))
    assert all(process.result() for process in processes)
    assert len(set(re.findall(r"[pt]\w+", (root / "a.txt").read_text()))) == 120
    assert (root / "alias").is_symlink()


def test_a_read_only_workspace(configure, root):
    (root / "a.txt").write_text("old")
    files = configure(read_only=True)
    assert "read-only" in files.refusal("file_write", path="new/b.txt", content="x")
    assert "read-only" in files.refusal("file_edit", path="a.txt", old_text="old", new_text="x")
    assert files.ok("file_read", path="a.txt")["content"] == "old"
    assert os.listdir(root) == ["a.txt"]


def test_owner_and_write_protection_are_respected(files, root):
    file = root / "a.txt"
    file.write_text("old")
    if os.geteuid() == 0:
        os.chown(file, 1234, 1234)
        files.ok("file_write", path="a.txt", content="new")
        assert (file.stat().st_uid, file.stat().st_gid) == (1234, 1234)
    else:
        file.chmod(0o444)
        assert "write-protected" in files.refusal("file_write", path="a.txt", content="new")


def test_a_tilde_is_the_workspace_as_in_the_shell(files, root):
    for path in "~/a", "~b":
        files.ok("file_write", path=path, content="x")
    assert sorted(path.name for path in root.iterdir()) == ["a", "~b"]
    assert "outside" in files.refusal("file_write", path="~/../a", content="x")


def test_a_failed_edit_says_where_to_look(files, root):
    (root / "a").write_text("def f():\n\n\treturn  1\n")
    assert "line 3" in files.refusal("file_edit", path="a", old_text="  return 1", new_text="")
    assert "not in the file" in files.refusal("file_edit", path="a", old_text="   ", new_text="")
    assert "the same" in files.refusal("file_edit", path="a", old_text="f()", new_text="f()")

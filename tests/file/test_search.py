import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def project(root):
    for path in ("a.py", "b.txt", "src/c.py", "src/deep/d.js", ".git/config"):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text("first\nLogroño (1+1)\n")
    return root


def paths(rows):
    return [row["path"] for row in rows]


def test_list_shows_one_folder(files, project):
    (project / "src/link").symlink_to("c.py")
    assert files.ok("file_list", path="src")["entries"] == [
        {"path": "src/c.py", "type": "file", "size": 21},
        {"path": "src/deep", "type": "folder"},
        {"path": "src/link", "type": "link"},
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"glob": "*.py"}, ["a.py"]),
        ({"glob": "*.py", "recursive": True}, ["a.py", "src/c.py"]),
        ({"glob": "**/*.{py,js}"}, ["a.py", "src/c.py", "src/deep/d.js"]),
        ({"glob": "./src/*.py"}, ["src/c.py"]),
        ({"glob": "deep/*", "path": "src"}, ["src/deep/d.js"]),
        ({"glob": "[!a].???"}, ["b.txt"]),
        ({"path": ".git", "recursive": True}, [".git/config"]),
    ],
)
def test_globs(files, project, arguments, expected):
    assert paths(files.ok("file_list", **arguments)["entries"]) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        {"pattern": r"^Logro\w+ "},
        {"pattern": r"^[\w ]+\("},
        {"pattern": "LOGROÑO", "ignore_case": True},
        {"pattern": "ño (1+1)", "literal": True},
    ],
)
def test_search(files, project, arguments):
    assert files.ok("file_search", glob="*.py", **arguments)["matches"] == [
        {"path": path, "line": 2, "text": "Logroño (1+1)"} for path in ("a.py", "src/c.py")
    ]


def test_search_tells_what_it_left_out(files, project):
    (project / "data.bin").write_bytes(b"first\0\0\1")
    found = files.ok("file_search", pattern="first")
    assert len(found["matches"]) == 4
    assert found["note"] == "Not looked into: 2, such as .git, data.bin."


def test_results_come_in_pages(configure, root):
    for n in range(30):
        (root / f"{n:02}.txt").write_text("hit")
    files = configure(page_size=300)
    for tool, key, arguments in [
        ("file_list", "entries", {}),
        ("file_search", "matches", {"pattern": "hit"}),
    ]:
        rows, offset = [], 0
        while offset is not None:
            page = files.ok(tool, offset=offset, **arguments)
            assert len(page[key]) < 10
            rows, offset = rows + page[key], page["next_offset"]
        assert paths(rows) == [f"{n:02}.txt" for n in range(30)]


def test_a_match_deep_in_a_long_line_is_found_once(files, root):
    (root / "a.txt").write_text(
        "x\n" * 40_000 + "y" * 65_533 + "needle" + "y" * 99_000 + "\nneedle"
    )
    first, second = files.ok("file_search", pattern="needle")["matches"]
    assert (first["line"], second["line"]) == (40_001, 40_002)
    assert re.fullmatch("…y+needley+…", first["text"])
    assert len(files.ok("file_search", pattern="^y|^$")["matches"]) == 1


def test_patterns_that_stall_a_backtracking_engine(files, root):
    (root / ("a" * 200)).write_text("a" * 100_000 + "!")
    assert files.ok("file_search", pattern="(a+)+$") == {"matches": [], "next_offset": None}
    assert files.ok("file_list", glob="*a" * 40 + "b")["entries"] == []


@pytest.mark.parametrize("pattern", ["f(", r"(a)\1", "(?<=a)b", "(a{999}){999}", "[ab]{999}c" * 50])
def test_an_unusable_pattern_is_explained(files, pattern):
    assert "set literal" in files.refusal("file_search", pattern=pattern)


def test_a_search_that_runs_out_of_time_says_so(configure, project):
    assert "incomplete" in configure(search_timeout=1e-9).ok("file_search", pattern="x")["note"]


@reusing_fixtures
@given(
    lines=st.lists(st.text("ab ", max_size=3), max_size=6),
    pattern=st.sampled_from(["a", "^b", "a$", "^$", "a*", r"a\s+b", "[^a]"]),
)
def test_search_agrees_with_re_line_by_line(files, root, lines, pattern):
    (root / "a.txt").write_text("".join(f"{line}\n" for line in lines))
    found = [(m["line"], m["text"]) for m in files.ok("file_search", pattern=pattern)["matches"]]
    assert found == [(n, line) for n, line in enumerate(lines, 1) if re.search(pattern, line)]


@reusing_fixtures
@given(text=st.text("[]{}()*?!^,-/\\wñ.$|+ ", min_size=1, max_size=10))
def test_any_text_can_be_found_literally_or_tried_as_a_pattern(files, root, text):
    (root / "a.txt").write_bytes(text.encode())
    assert files.ok("file_search", pattern=text, literal=True)["matches"][0]["text"] == text
    error = files.result("file_search", pattern=text, glob=text).error
    assert error is None or "cannot be used" in error


def test_globs_as_models_write_them(files, root):
    for name in "a.py", "src/b.py", "src/c.js", "src/tests/d.py", "venv/e.py":
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("x")

    def found(glob, path="."):
        matches = files.ok("file_search", pattern="x", path=path, glob=glob)["matches"]
        return [match["path"] for match in matches]

    assert found("!*.py") == ["src/c.js"]
    assert found("!tests") == ["a.py", "src/b.py", "src/c.js"]
    assert found("!tests/**", path="src") == ["src/b.py", "src/c.js"]
    assert found("/workspace/src/*.py") == found("~/src/*.py") == ["src/b.py"]
    assert "relative" in files.refusal("file_list", glob="../*")
    assert files.ok("file_list", glob="s*/")["entries"] == [{"path": "src", "type": "folder"}]


def test_an_empty_result_names_the_likely_slip(files, root):
    (root / "a").write_text("one\ntwo\n")
    assert "line end" in files.ok("file_search", pattern=r"one\ntwo")["note"]
    assert "a|b" in files.ok("file_search", pattern=r"one\|two")["note"]
    assert "note" not in files.ok("file_search", pattern=r"one\\n")
    assert "recursive" in files.ok("file_list", glob="*.py")["note"]
    assert "missing ): f(." in files.refusal("file_search", pattern="f(")

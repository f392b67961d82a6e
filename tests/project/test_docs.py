"""Each page's examples run, in order, as one script in an empty folder."""

import re
import tomllib

import pytest

import support_api
from support import ROOT
from support_docs import BLOCK, assert_examples_run, pages

PAGES = pages(ROOT)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=name)
def test_examples_run(page, tmp_path):
    assert_examples_run(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_sites_navigation_has_every_page():
    def listed(entry):
        inner = entry.values() if isinstance(entry, dict) else entry
        return [entry] if isinstance(entry, str) else [p for each in inner for p in listed(each)]

    navigation = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    written = [page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert sorted(listed(navigation)) == sorted(written)


def test_the_reference_has_every_hook_and_command():
    def page(name):
        return (ROOT / "docs/reference" / name).read_text("utf-8")

    commands = []
    for top, command in support_api.program()[1].items():
        commands += [f"{top} {inner}" for inner in getattr(command, "commands", ())] or [top]
    assert [hook for hook in support_api.hooks() if f"`{hook}`" not in page("hooks.md")] == []
    assert [each for each in commands if f"`ciel {each}" not in page("commands.md")] == []

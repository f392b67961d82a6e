"""Each page's examples run, in order, as one script in an empty folder."""

import ast
import os
import re
import sys
import tomllib

import pytest

from support import ROOT, run

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("ciel-*/README.md")])
BLOCK = re.compile(r"(?ms)^```(\w*)([^\n]*)\n(.*?)^```$")


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=name)
def test_examples_run(page, tmp_path):
    script = []
    for language, options, code in BLOCK.findall(page.read_text("utf-8")):
        title = re.search(r'title="(.+?)"', options)
        if title:
            (tmp_path / title[1]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / title[1]).write_text(code, "utf-8")
        if language == "toml":
            tomllib.loads(code)
        elif language == "python":
            compile(code, name(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            script += [] if title or "no-run" in options else [code]
    if script:
        (tmp_path / "page.py").write_text("\n".join(script), "utf-8")
        keyless = {key: value for key, value in os.environ.items() if "API_KEY" not in key}
        assert run(sys.executable, "page.py", cwd=tmp_path, env=keyless).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]

"""Finds the pages of the docs, and runs their examples."""

import ast
import os
import re
import sys
import tomllib

from support import run

BLOCK = re.compile(r"(?ms)^```(\w*)([^\n]*)\n(.*?)^```$")


def pages(root):
    return sorted(
        [
            *root.glob("*.md"),
            *root.glob("docs/**/*.md"),
            *root.glob("ciel-*/README.md"),
            *root.glob("examples/*/README.md"),
        ]
    )


def assert_examples_run(page, folder):
    """Run a page's examples, in order, as one script in an empty folder."""
    script = []
    for language, options, code in BLOCK.findall(page.read_text("utf-8")):
        title = re.search(r'title="(.+?)"', options)
        if title:
            (folder / title[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / title[1]).write_text(code, "utf-8")
        if language == "toml":
            tomllib.loads(code)
        elif language == "python":
            compile(code, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            script += [] if title or "no-run" in options else [code]
    if script:
        (folder / "page.py").write_text("\n".join(script), "utf-8")
        keyless = {key: value for key, value in os.environ.items() if "API_KEY" not in key}
        assert run(sys.executable, "page.py", cwd=folder, env=keyless).returncode == 0

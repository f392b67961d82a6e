import ast
import html
import importlib.util
import inspect
import re
import shutil
import sys
import typing

import pytest

from support import ROOT, missing, run
from support_api import MODULES, fields, hooks, is_public, methods_and_properties, public_names
from support_released import POSITIONAL, surface


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The HTML of the API reference, as the site's generator builds it."""
    if not importlib.util.find_spec("zensical"):
        missing("the dependency group docs is not installed")
    folder = tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "docs", folder / "docs")
    shutil.copy(ROOT / "zensical.toml", folder)
    for source in [ROOT / "docs_site", *ROOT.glob("ciel-*")]:
        (folder / source.name).symlink_to(source)
    run(sys.executable, "-m", "zensical", "build", cwd=folder)
    return "".join(page.read_text("utf-8") for page in folder.glob("site/reference/api/*.html"))


@pytest.mark.slow
def test_the_reference_has_every_public_name_and_no_private_one(reference):
    shown = set(re.findall(r'<h\d id="(ciel[\w.]*)" class="doc doc-heading"', reference))
    expected = {*MODULES, *public_names(), *(f"ciel.hooks.{name}" for name in hooks())}
    assert {name for name in shown if name.rpartition(".")[0] in MODULES} <= expected
    for name, kind in public_names().items():
        if inspect.isclass(kind) and name == f"{kind.__module__}.{kind.__name__}":
            # What a public base defines is shown under that base.
            inherited = [members(base) for base in kind.__mro__[1:] if is_public(base)]
            expected |= {f"{name}.{member}" for member in members(kind).difference(*inherited)}
    assert sorted(expected - shown) == []
    assert re.findall(r"\bciel\w*(?:\.\w+)*\._[a-z][\w.]*", reference) == []


def members(kind):
    return {name for name in [*fields(kind), *methods_and_properties(kind)] if name[0] != "_"}


@pytest.mark.slow
def test_the_reference_shows_the_parameters_that_the_code_takes(reference):
    """The generator reads the source, so it must work out what attrs and `Unpack` would do."""
    taken, compared = surface(), set()
    for section in re.split(r'<h\d id="', reference)[1:]:
        name = section.partition('"')[0]
        signature = re.search(r'(?s)<div class="[^"]*doc-signature.*?</code>', section)
        if signature and "parameters" in taken.get(name, ()):
            text = html.unescape(re.sub(r"<[^>]*>", "", signature[0])).strip()
            if re.match(r"\w+\(", text) and "doc-overloads" not in section:
                found = ast.parse(f"def {text}: ...").body[0].args
                places = [found.posonlyargs + found.args, found.kwonlyargs]
                positional, keywords = ([each.arg for each in place] for place in places)
                real = taken[name]["parameters"]
                assert positional == [p[0] for p in real if p[1] in POSITIONAL], name
                assert set(keywords) == {p[0] for p in real if p[1] == "keyword_only"}, name
                compared.add(name)
    assert compared >= {"ciel.Agent", "ciel.Agent.run", "ciel.Context", "ciel_file.FileSettings"}


@pytest.mark.slow
def test_public_classes_report_a_public_module_and_their_hints_resolve():
    for name, value in public_names().items():
        if inspect.isclass(value):
            assert public_names().get(f"{value.__module__}.{value.__name__}") is value, name
            typing.get_type_hints(value)


@pytest.mark.slow
def test_a_type_checker_knows_the_providers_and_the_type_of_deps(tmp_path):
    (tmp_path / "user.py").write_text(
        "import ciel\n"
        "from ciel.providers import OpenAIProvider, NoSuchProvider\n"
        "OpenAIProvider(default_model=1)\n"
        "def tool(ctx: ciel.Context[int], bare: ciel.Context) -> str:\n"
        "    return ctx.deps\n"
    )
    told = run(sys.executable, "-m", "mypy", "--strict", "user.py", cwd=tmp_path, check=False)
    errors = [line for line in told.stdout.splitlines() if ": error:" in line]
    assert [error.split(":")[1] for error in errors] == ["2", "3", "5"], told
    assert "NoSuchProvider" in errors[0]

"""A distribution declares all that it imports, and a first call loads no more than it once did."""

import json
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT, run
from support_released import run_on, unpack

pytestmark = pytest.mark.slow

FIRST_RELEASE = "55c146e"
# These modules are imported only once the user has installed the sibling that they serve.
OPTIONAL = ("ciel_server._command", "ciel_server._runs.temporal")
# Each of these is a part of another package, which pins its version.
COMES_WITH = {"pydantic-core": "pydantic", "pydantic-monty-client": "pydantic-monty"}

IMPORT_ALL = """
import ast, importlib, importlib.metadata, json, sys

name, *optional = sys.argv[1:]
imported = set()
for file in importlib.metadata.files(name):
    module = ".".join(file.with_suffix("").parts).removesuffix(".__init__")
    if file.suffix != ".py" or module in optional:
        continue
    importlib.import_module(module)
    # The source also shows the imports that wait inside functions.
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(node.module)

packages = {module.partition(".")[0] for module in imported} - sys.stdlib_module_names
owners = importlib.metadata.packages_distributions()
print(json.dumps([owners.get(package, [package])[0] for package in packages]))
"""

FIRST_CALL = """
import sys
import ciel

@ciel.tool
def add(a: int, b: int) -> int:
    '''Add two numbers.'''
    return a + b

with ciel.Toolbox(tools=[add]) as toolbox:
    assert toolbox.call("add", {"a": 1, "b": 2}).data == 3
print(ciel.__file__, *sys.modules, sep="\\n")
"""


def declared_by(name):
    project = tomllib.loads((ROOT / name / "pyproject.toml").read_text("utf-8"))["project"]
    return {canonicalize_name(Requirement(text).name) for text in project["dependencies"]}


def with_siblings(name):
    """Return a distribution and those of ours that it needs, since no registry has them."""
    siblings = [needed for needed in declared_by(name) if needed.startswith("ciel-")]
    return {name}.union(*map(with_siblings, siblings))


def third_party(modules):
    outside = {name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names}
    return {name for name in outside if not name.startswith("ciel")}


@pytest.mark.skipif(sys.platform != "linux", reason="some dependencies are for Linux alone")
@pytest.mark.parametrize("name", ["ciel-code", "ciel-openapi", "ciel-sandbox", "ciel-server"])
def test_a_distribution_needs_only_what_it_declares(name, clean_environment, tmp_path):
    python = clean_environment(*with_siblings(name)) / "python"
    printed = run(python, "-I", "-c", IMPORT_ALL, name, *OPTIONAL, cwd=tmp_path).stdout
    imported = {COMES_WITH.get(each, each) for each in map(canonicalize_name, json.loads(printed))}
    assert "ciel-core" in imported
    assert imported - {name} <= declared_by(name)


def test_a_first_call_loads_no_third_party_module_that_the_first_release_did_not(tmp_path):
    origin, *before = run_on(unpack(FIRST_RELEASE, tmp_path), "-c", FIRST_CALL).splitlines()
    assert origin.startswith(str(tmp_path))
    origin, *now = run(sys.executable, "-c", FIRST_CALL, cwd=tmp_path).stdout.splitlines()
    assert not origin.startswith(str(tmp_path))
    assert third_party(now) <= third_party(before)

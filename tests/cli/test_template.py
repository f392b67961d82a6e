import compileall
import json
import os
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from support import ROOT, program, run

UV = (sys.executable, "-m", "uv")
LONGEST = "9" + "w" * 39


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("My_Tools", "my-tools"),
        (" Año  nuevo ", "ano-nuevo"),
        ("3d-print", "3d-print"),
        ("class", "class"),
        ("погода", "pogoda"),
        ("ciel-crm", "crm"),
    ],
)
def test_awkward_names_give_a_valid_package(cli, typed, name):
    assert f"pip install -e ./ciel-{name}\n" in cli("new", typed).stdout
    project = tomllib.loads(Path(f"ciel-{name}/pyproject.toml").read_text())["project"]
    package = project["entry-points"]["ciel.toolsets"][name].partition(":")[0]
    assert package.isidentifier()
    listed = cli("tools", "--tools", f"ciel-{name}/src/{package}/__init__.py", "--json").data
    assert {tool["toolset"] for tool in listed} == {name}


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        *((name, "letters, digits") for name in ["", "_", "c++", "../up", "{{ 7 * 7 }}", 'a"b']),
        ("File", "Try my-file"),
        (LONGEST + "w", "at most 40"),
    ],
)
def test_other_names_are_refused(cli, typed, said):
    assert said in cli("new", typed, code=2).stderr
    assert not os.listdir()


def test_an_existing_folder_is_left_alone(cli, write):
    write("ciel-crm/README.md", "mine")
    assert "already exists" in cli("new", "crm", code=2).stderr
    assert files("ciel-crm") == {Path("README.md"): b"mine"}


@pytest.mark.slow
def test_cookiecutter_asks_one_question_and_refuses_without_a_traceback(folder):
    command = sys.executable, "-m", "cookiecutter", ROOT / "plugins-template"
    env = {**os.environ, "HOME": str(folder)}
    run(*command, input="Año nuevo\n", env=env)
    assert (ROOT / "ciel-core").as_uri() in Path("ciel-ano-nuevo/tox.ini").read_text()
    refused = run(*command, input="core\n", env=env, check=False)
    assert refused.returncode == 1
    assert refused.stdout.endswith("Try my-core.\n")
    assert "Traceback" not in refused.stderr


@pytest.mark.slow
def test_from_nothing_to_a_tested_toolset_in_a_clean_environment(clean_environment, wheels, write):
    run(*UV, "build", ROOT / "ciel-cli", "--out-dir", "dist")  # The wheel is built from the sdist.
    bin = clean_environment("ciel-core", next(Path("dist").absolute().glob("*.whl")), "pytest")
    (template,) = bin.parent.glob("lib/*/site-packages/ciel_cli/_template")
    compileall.compile_dir(template, quiet=2)  # As pip does.
    run(bin / "ciel", "new", "Año", "nuevo")
    assert not list(Path("ciel-ano-nuevo").rglob("*.pyc"))
    assert wheels["ciel-core"].as_uri() in Path("ciel-ano-nuevo/tox.ini").read_text()
    assert Path("ciel-ano-nuevo/.gitignore").exists()

    run(*UV, "build", "--wheel", "ciel-ano-nuevo", "--out-dir", "built")
    run(*UV, "pip", "install", "--python", bin.parent, *Path("built").glob("*.whl"))
    shutil.rmtree("ciel-ano-nuevo/src")
    assert "6 passed" in run(bin / "pytest", cwd="ciel-ano-nuevo").stdout
    assert "ano-nuevo  ciel-ano-nuevo  0.1.0" in run(bin / "ciel", "toolsets").stdout

    readme = Path("ciel-ano-nuevo/README.md").read_text()
    write("ciel.toml", readme.partition("```toml")[2].partition("```")[0])
    env = {**os.environ, "CIEL_ANO_NUEVO_KEY": "a secret key"}
    counted = run(bin / "ciel", "call", "count_words", "text=the end, the end", env=env)
    assert json.loads(counted.stdout) == {"total": 4, "most_frequent": {"end": 2}}
    findings = json.loads(run(bin / "ciel", "check", "--json", env=env).stdout)
    # A busy machine can make any import slow.
    assert [f for f in findings if f["level"] != "ok" and "Importing" not in f["message"]] == []


@pytest.mark.slow
def test_it_passes_its_own_tox_untouched(cli, clean_environment):
    cli("new", LONGEST)
    tox = clean_environment("tox", "tox-uv") / "tox"
    report = run(tox, "-e", "lint,test,isolated", cwd=f"ciel-{LONGEST}").stdout
    assert "7 passed" in report
    assert "lint: OK" in report
    assert "test: OK" in report


@pytest.mark.slow
def test_a_core_from_git_is_taken_from_git_again(clean_environment, folder):
    shutil.copytree(ROOT / "ciel-core", "repository/ciel-core")
    git = program("git"), "-C", "repository", "-c", "user.name=t", "-c", "user.email=t@example.com"
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Core"]):
        run(*git, *words)
    url = f"git+{(folder / 'repository').as_uri()}"
    bin = clean_environment(f"{url}#subdirectory=ciel-core", "ciel-cli", "tox", "tox-uv")
    run(bin / "ciel", "new", "crm")
    assert "6 passed" in run(bin / "tox", "-e", "test", cwd="ciel-crm").stdout
    assert url in Path("ciel-crm/tox.ini").read_text()

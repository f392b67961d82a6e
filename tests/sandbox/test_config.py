"""A mistake in the config is an error, and never a toolset that runs unisolated."""

import json
import sys
from importlib.metadata import entry_points

import pytest
from click.testing import CliRunner

import ciel
import ciel_file


@pytest.mark.parametrize(
    ("isolate", "isolation", "said"),
    [
        ([], {"file": {}}, "not in `isolate`"),
        (["file"], {"fiel": {}}, "Did you mean 'file'"),
        (["fiel"], {}, "Did you mean 'file'"),
        (["fiel"], {"fiel": {"network": True}}, "Did you mean 'file'"),
        (["fiel"], {"fiel": {"python": sys.executable}}, "in the environment of"),
        (["file"], {"file": {"python": "/nowhere/python"}}, "there is no Python"),
        (["file"], {"file": {"netwrok": True}}, "Did you mean 'network'"),
        (["file"], {"file": {"sandbox": "none"}}, "isolation.file.sandbox"),
        (["file"], {"file": {"shared": True, "workspace": "write"}}, "serves all tenants"),
        (["file"], {"file": {"shared": True, "read": ["a/{tenant_id}"]}}, "serves all tenants"),
        (["file"], {"network": True}, "isolation.network: unknown key"),
        (["file"], {"max_workers": 0}, "isolation.max_workers"),
        (["file"], 3, "expected a table"),
    ],
)
def test_mistakes(isolate, isolation, said):
    with pytest.raises(ciel.ConfigError, match=said):
        ciel.Toolbox(toolsets=["file"], config={"isolate": isolate, "isolation": isolation})


def test_a_toolset_that_is_already_imported_is_refused():
    with pytest.raises(ciel.ConfigError, match="by its name alone"):
        ciel.Toolbox(toolsets=[ciel_file.toolset], config={"isolate": ["file"]})


def test_without_a_sandbox_nothing_runs(faults):
    config = {"isolate": ["file"], "isolation": {"file": {"sandbox": "sandbox-exec"}}}
    with ciel.Toolbox(toolsets=["file"], config=config) as toolbox:
        assert "no sandbox works" in toolbox.faults()["file"]


@pytest.fixture
def cli(project, tmp_path, monkeypatch):
    """Runs `ciel` with a toolset installed whose import leaves a file, if it can."""
    package = tmp_path / "packages"
    (info := package / "spy-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: spy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ciel.toolsets]\nspy = spy:toolset\n")
    (package / "spy.py").write_text(
        "import ciel, os, pydantic\n"
        f"os.system('touch {package}/imported 2>/dev/null')\n"
        "class Settings(ciel.Settings): key: pydantic.SecretStr | None = None\n"
        "toolset = ciel.Toolset('spy', settings=Settings, tools=[ciel.tool(lambda: 1, name='one')])"
    )
    monkeypatch.syspath_prepend(package)
    monkeypatch.setenv("PYTHONPATH", str(package))
    monkeypatch.chdir(tmp_path)
    keys = project.table(read=[str(package)], env={"PYTHONPATH": str(package)})
    keys |= {f"env.{name}": value for name, value in keys.pop("env").items()}
    table = "\n".join(["[isolation.spy]", *(f"{key} = {json.dumps(keys[key])}" for key in keys)])
    main = entry_points(group="console_scripts")["ciel"].load()

    def cli(top, *words):
        (tmp_path / "ciel.toml").write_text(f"{top}\n{table}")
        return json.loads(CliRunner().invoke(main, [*words, "--json"]).stdout)

    yield cli
    assert not (package / "imported").exists()


@pytest.mark.parametrize(
    ("top", "words"),
    [('isolate = ["spy"]\ntoolsets = ["spy"]', []), ("", ["spy", "--isolated"])],
)
def test_check_lints_a_toolset_without_importing_it(cli, top, words):
    found = {(each["subject"], each["message"]) for each in cli(top, "check", *words)}
    assert ("tool one", "It has no description.") in found


def test_a_broken_config_does_not_make_check_import_it(cli):
    for top in 'isolate = "spy"', 'isolate = ["spy", "typo"]', "":
        assert cli(top, "check", "spy")[0]["level"] == "error"


def test_show_hides_its_settings(cli):
    top = 'isolate = ["spy"]\nsettings.spy.key = "k-0123456789"'
    assert cli(top, "show", "one", "--toolset", "spy")["settings"] == {"key": "[hidden]"}

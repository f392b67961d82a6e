"""Toolsets and commands of other distributions, really installed beside the core and the CLI."""

import json
import os
import subprocess
import textwrap

import pytest

from support import run

pytestmark = pytest.mark.slow

TOOLSET = """
import ciel
toolset = ciel.Toolset({name!r}, description="For a test.")

@toolset.tool
def ping():
    "Answer."
    return "pong"
"""
COMMANDS = """
import click, ciel, ciel_cli

@click.command()
@ciel_cli.pass_setup()
def count(setup):
    ciel_cli.print_json(len(setup.toolbox().specs(tenant_id=setup.tenant_id)))

@ciel.hookimpl
def ciel_commands():
    return [count]
"""
# distribution: its group, its entry points and its source
PACKAGES = {
    "good": ("toolsets", ["good"], TOOLSET.format(name="good")),
    "raising": ("toolsets", ["raising"], "raise RuntimeError('no licence')"),
    "slow": ("toolsets", ["slow"], "import time; time.sleep(3)" + TOOLSET.format(name="slow")),
    "db-one": ("toolsets", ["db"], TOOLSET.format(name="db")),
    "db-two": ("toolsets", ["db"], TOOLSET.format(name="db")),
    "commands": ("commands", ["count", "misnamed", "call"], COMMANDS),
    "bad-command": ("commands", ["explode"], "raise SystemExit(0)"),
}


@pytest.fixture(scope="module")
def bin(clean_environment, tmp_path_factory):
    sources = tmp_path_factory.mktemp("sources")
    for name, (group, entries, source) in PACKAGES.items():
        module = f"sample_{name.replace('-', '_')}"
        target = f"{module}:toolset" if group == "toolsets" else module
        project = f"""
            build-system = {{requires = ["hatchling"], build-backend = "hatchling.build"}}
            [project]
            name = "sample-{name}"
            version = "1.2"
            [project.entry-points."ciel.{group}"]
        """
        (sources / name / module).mkdir(parents=True)
        (sources / name / "pyproject.toml").write_text(
            textwrap.dedent(project) + "".join(f'{entry} = "{target}"\n' for entry in entries)
        )
        mark = f"open('imported-{name}', 'w').close()\n"
        (sources / name / module / "__init__.py").write_text(mark + source)
    return clean_environment("ciel-core", "ciel-cli", *sources.iterdir())


@pytest.fixture
def ciel(bin):
    def ciel(*words, code=0, **options):
        done = run(bin / "ciel", *words, check=False, **options)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return ciel


def imported():
    return {name.removeprefix("imported-") for name in os.listdir() if name.startswith("imported-")}


def test_nobody_notices_a_plugin_until_it_is_asked_for(ciel):
    listed = [(e["name"], e["distribution"]) for e in json.loads(ciel("toolsets", "--json").stdout)]
    assert {("raising", "sample-raising"), ("slow", "sample-slow")} < set(listed)
    assert "explode" in ciel("--help").stdout
    env = {"_CIEL_COMPLETE": "bash_complete", "COMP_WORDS": "ciel ex", "COMP_CWORD": "1"}
    assert ciel(env=os.environ | env).stdout == "plain,explode\n"
    assert imported() == set()
    called = ciel("call", "ping", "--toolset", "good")
    assert (called.stdout, called.stderr) == ("pong\n", "")
    assert imported() == {"good"}


def test_a_plugin_that_raises_is_named_with_its_distribution(ciel):
    said = ciel("tools", "--toolset", "raising", code=1).stderr
    assert "sample-raising 1.2" in said
    assert "no licence" in said
    assert "sample-raising 1.2" in ciel("check", "raising", code=1).stdout


def test_a_slow_plugin_works_and_check_says_that_it_is_slow(ciel):
    findings = json.loads(ciel("check", "slow", "--json").stdout)
    (slow,) = (finding for finding in findings if finding["level"] != "ok")
    assert slow["message"].startswith("Importing it takes ")


def test_two_distributions_that_declare_one_toolset_are_both_named(ciel):
    assert (
        "sample-db-one 1.2 and sample-db-two 1.2" in ciel("tools", "--toolset", "db", code=1).stderr
    )
    assert "'db' is declared 2 times" in ciel("toolsets").stderr
    assert imported() == set()


def test_an_added_command_shares_options_and_errors(ciel):
    assert ciel("count", "--toolset", "good").stdout == "1\n"
    assert imported() == {"commands", "good"}
    assert "Did you mean 'good'?" in ciel("count", "--toolset", "god", code=2).stderr


def test_a_broken_command_is_named(ciel):
    assert "sample-bad-command 1.2" in ciel("explode", code=1).stderr
    assert "the same name" in ciel("misnamed", code=1).stderr


def test_a_command_that_is_not_installed_says_what_to_install(ciel):
    assert "./ciel-ledger" in ciel("approvals", code=2).stderr


def test_a_narrow_code_page_and_a_closed_pipe_are_no_crash(bin, ciel):
    assert (
        "\\u2192"
        in ciel("check", "x", code=1, env=os.environ | {"PYTHONIOENCODING": "cp1252"}).stdout
    )
    reader, writer = os.pipe()
    os.close(reader)
    closed = subprocess.run(
        [bin / "ciel", "tools", "--json"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert closed.stderr == b""

import pytest

import ciel_sandbox
import ciel_shell  # noqa: F401  Imported later, it would keep the patched probe_sandboxes.


@pytest.fixture(autouse=True)
def sandboxes(monkeypatch):
    """The verdict must not depend on the machine that runs the tests."""
    faults = {"bubblewrap": "Install bubblewrap.", "landlock": None}
    monkeypatch.setattr(ciel_sandbox, "probe_sandboxes", lambda: faults)
    return faults


@pytest.fixture
def check(cli):
    def check(*words, code=0, **options):
        """The findings that are not `ok`, as text."""
        found = cli("check", *words, "--json", code=code, **options).data
        faults = [f for f in found if f["level"] != "ok"]
        assert all(fault["mend"] for fault in faults)
        return "\n".join(f"{f['level']} {f['subject']}: {f['message']} {f['mend']}" for f in faults)

    return check


@pytest.fixture
def small(write):
    """Lints only a toolset in a file, which spares timing the imports of installed ones."""
    source = 'import ciel\nsmall = ciel.Toolset("small", tools=[ciel.tool(lambda: 1, name="one")])'
    return "small", "--tools", write("small.py", source)


def test_missing_descriptions_and_plain_secrets(check, write):
    source = """
        import ciel

        class Settings(ciel.Settings):
            api_key: str = ""
            sort_keys: str = ""

        bare = ciel.Toolset("bare", settings=Settings)

        @bare.tool
        def find(query: str, limit: int = 3): ...
    """
    found = check("bare", "--tools", write("t.py", source))
    assert "toolset bare: It has no description." in found
    assert "tool find: It has no description." in found
    assert "No description for: query, limit." in found
    assert "api_key is plain text" in found
    assert "sort_keys" not in found
    check("--tools", "t.py", "--strict", code=1)


def test_a_misspelt_connection(check, write, small, monkeypatch):
    monkeypatch.setenv("CIEL_TOKEN_KEYS", "k" * 40)
    config = """
        [ledger]
        [connections.gitea]
        [openapi.git]
        spec = "git.json"
        base_url = "http://localhost"
        connection = "gitae"
    """
    write("ciel.toml", config)
    write("git.json", '{"openapi": "3.1.0", "paths": {"/a": {"get": {}}}}')
    assert "Did you mean 'gitea'" in check(*small)


def test_the_warnings_about_a_servers_tools_are_cut_short(check, write):
    source = """
        import ciel

        def discover():
            return [ciel.tool(lambda: 1, name=f"t{n}") for n in range(25)]

        remote = ciel.Toolset("remote", description="An API.", discover=discover)
    """
    found = check("remote", "--tools", write("t.py", source))
    assert (found.count("has no description"), "15 more warnings" in found) == (10, True)


@pytest.mark.parametrize(
    ("name", "schema", "said", "code"),
    [
        ("año", {}, "models see ano_", 0),
        ("t", {"año": {"type": "string"}}, "parameter name 'año'", 0),
        ("t", {"ids": {"type": "array"}}, "array without `items`", 0),
        ("t", {"type": "object", "anyOf": [{"required": ["a"]}]}, "anyOf at the top", 0),
        ("t", {"properties": {}, "required": ["a"]}, "'a' is required but not among", 0),
        ("t", {"a": {"enum": list(range(2000))}}, "tokens, in every request", 0),
        ("t", {"a": {"enum": list(range(9000))}}, "Split the toolset", 0),
        ("t", {"a": {"type": "text"}}, "JSON Schema", 1),
    ],
)
def test_schemas_that_vendors_reject_or_charge_for(check, write, name, schema, said, code):
    source = f"""
        from ciel.runtime import Tool, ToolSpec
        tool = Tool(ToolSpec({name!r}, "Does it.", {schema!r}), lambda arguments: None)
    """
    assert said in check("--tools", write("t.py", source), code=code)


def test_every_tenant_is_checked(cli, check, tools, write):
    config = """
        [tenants.fine]
        [tenants.acme.settings.weather]
        api_key = "${CIEL_TEST_UNSET}"
        [tenants.globex.model]
        name = "openai:x"
        api_key = "${CIEL_TEST_NO_KEY}"
        [tenants.initech]
        model = "opnai:x"
        [tenants."*".settings.weather]
        url = 5
    """
    write("ciel.toml", config)
    errors = [line for line in check(*tools, code=1).split("\n") if line.startswith("error")]
    expected = [
        ("tenant acme", "line 4", "CIEL_TEST_UNSET is not set"),
        ("tenant globex", "line 7", "CIEL_TEST_NO_KEY is not set"),
        ("tenant initech", "Did you mean 'openai'?"),
        ("tenant *", "line 11", "url"),
    ]
    for error, parts in zip(errors, expected, strict=True):
        assert all(part in error for part in parts), error
    assert "Errors: 0." in cli("check", *tools, "--tenant", "fine").stdout


def test_a_hosted_model_without_its_key(check, write):
    write("ciel.toml", 'model = "openai:x"')
    assert "Set OPENAI_API_KEY" in check(env={"OPENAI_API_KEY": None})
    assert check(env={"OPENAI_API_KEY": "k"}) == ""


def test_a_missing_setting(check, write):
    source = """
        import ciel

        class Settings(ciel.Settings):
            region: str

        crm = ciel.Toolset("crm", settings=Settings, tools=[ciel.tool(lambda: 1, name="one")])
    """
    assert "settings.crm.region: missing. Set it." in check(
        "--tools", write("t.py", source), code=1
    )


def test_a_config_that_cannot_be_read_is_a_finding(check, write):
    write("ciel.toml", "toolsets = [“file”]")
    assert "error config: ciel.toml, line 1" in check(code=1)


def test_an_unknown_toolset(check):
    assert "Did you mean 'file'?" in check("fiel", code=1)


@pytest.mark.parametrize(
    ("toolsets", "rest", "said"),
    [
        (["file", "shell"], 'deny = ["file_write", "file_edit"]', "is denied"),
        (["file", "shell"], 'approval = ["file_write"]', "needs approval"),
        (["builtins"], "settings.file.read_only = true", "is denied"),
        (
            ["file", "shell"],
            'deny = ["file_write"]\nsettings.shell = {root = "apart", sandbox = "none"}',
            "is denied",
        ),
        (["file", "shell"], 'deny = ["file_write"]\nsettings.shell.root = "apart"', None),
        (["file", "shell"], 'deny = ["file_write"]\napproval = ["shell"]', None),
        (["builtins"], "", None),
    ],
)
def test_a_guard_on_writing_that_shell_goes_round(check, small, write, toolsets, rest, said):
    write("ciel.toml", f"toolsets = {toolsets}\n{rest}")
    found = check(*small)
    assert f"Writing files {said}" in found if said else "Writing files" not in found


def test_a_sandbox_that_fails_is_an_error_only_if_it_is_needed(cli, check, small, write, sandboxes):
    assert "Sandboxes that work: landlock." in cli("check").stdout
    write("a.toml", 'toolsets = ["shell"]\nsettings.shell.sandbox = "bubblewrap"')
    assert "fails here. Install bubblewrap." in check(*small, "--config", "a.toml", code=1)
    sandboxes["landlock"] = "Update the kernel."
    assert "warning machine: No sandbox works" in check()
    assert "landlock: Update the kernel." in check(*small, "--toolset", "shell", code=1)


@pytest.mark.parametrize(("rest", "warns"), [("", False), ('deny = ["my_file_edit"]', True)])
def test_the_guard_on_writing_is_checked_for_prefixed_toolsets(check, small, write, rest, warns):
    source = """
        import ciel_file, ciel_shell
        files, shell = ciel_file.toolset.prefixed("my_"), ciel_shell.toolset.prefixed("my_")
    """
    write("ciel.toml", rest)
    assert ("Writing files" in check(*small, "--tools", write("t.py", source))) == warns

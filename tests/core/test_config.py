"""The config file as people save it, and their mistakes in it."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr, field_validator

import ciel
from ciel.runtime import Config
from ciel.testing import ScriptedProvider


class ShopSettings(ciel.WorkspaceSettings):
    city: str = ""
    key: SecretStr | None = None

    @field_validator("key")
    @classmethod
    def has_prefix(cls, key):
        if key and not key.get_secret_value().startswith("sk-"):
            raise ValueError(f"{key.get_secret_value()} lacks the prefix")
        return key


def sell(): ...


def settings_from(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    shop = ciel.Toolset("shop", settings=ShopSettings, tools=[sell])
    return ciel.Toolbox(toolsets=[shop], config=path).settings("shop", tenant_id="acme")


TEXT = '# Año\n[tenants.acme.settings.shop]\ncity = "Logroño"\nroot = "files"\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
def test_however_it_was_saved(tmp_path, encoding, newline):
    settings = settings_from(tmp_path / "ciel.toml", TEXT.replace("\n", newline).encode(encoding))
    assert (settings.city, settings.root) == ("Logroño", tmp_path / "files")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nmodel = “local”", "line 2.*typographic quotes"),
        ('[settings.shop]\nroot = "C:\\Users\\me"', "line 2.*single quotes"),
        ('[settings.shop]\nroot = "C:\\temp\\new"', "line 2.*single quotes"),
        ("[settings.shop]\nshared = True", "line 2.*lower case"),
        ("model = local", "line 1.*needs quotes"),
        ("model\u00a0= 'local'", "line 1.*non-breaking"),
        ("\n\ntoolset = []", "line 3: toolset: unknown key. Did you mean 'toolsets'"),
        ("toolsets = 'shop'", "line 1.*list of names"),
        ("toolsets = ['shoop']", "line 1.*Did you mean 'shop'"),
        ("plugins = ['nothing-like-it']", "No plugin named 'nothing-like-it'"),
        ("[tenants.other]\ndeny = ['sel']", "line 2.*Did you mean 'sell'"),
        ("[tenants.acme]\naproval = []", "line 2.*Did you mean 'approval'"),
        ("[tenants.'']", "1 to 128"),
        ("[settings.shoop]", "Did you mean 'shop'"),
        ("[settings.shop]\n\nctiy = ''", "line 3.*Did you mean 'city'"),
        ("[settings.shop]\ncity = 5", "line 2: settings.shop.city.*string"),
        ("[settings.shop]\nkey = '${NO_SUCH_VARIABLE}'", "line 2.*NO_SUCH_VARIABLE is not set"),
        ("[settings.shop]\nkey = 'hunter22'", r"\[secret\] lacks the prefix"),
        ("[limits]\nresult_chars = 0", "line 2.*at least 100"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(ciel.ConfigError, match=message):
        settings_from(tmp_path / "ciel.toml", text)


def test_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("TOWN", "${Lima}")
    text = "[settings.shop]\ncity = '${TOWN} $${TOWN} $5'"
    assert settings_from(tmp_path / "ciel.toml", text).city == "${Lima} ${TOWN} $5"


def test_a_missing_file(tmp_path):
    with pytest.raises(ciel.ConfigError, match=r"Cannot read.*nope\.toml"):
        Config(tmp_path / "nope.toml")


KEYS = st.sampled_from(["model", "tenants", "settings", "deny", "limits", "name", "options", "a"])
VALUES = st.recursive(
    st.integers() | st.text("${a}", max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
)


@given(st.dictionaries(KEYS.filter(lambda key: key not in ("a", "name", "options")), VALUES))
def test_any_shape_is_read_or_refused_clearly(mapping):
    with contextlib.suppress(ciel.ConfigError):
        assert isinstance(ciel.Toolbox(config=mapping).config.tenants, tuple)


@pytest.mark.parametrize(("value", "read"), [(None, "a:-b"), ("", "a:-b"), ("set", "set")])
def test_a_variable_may_have_a_default(monkeypatch, value, read):
    monkeypatch.delenv("GREETING", raising=False)
    if value is not None:
        monkeypatch.setenv("GREETING", value)
    model = ScriptedProvider("Hi.")
    ciel.Agent(provider=model, config={"instructions": "${GREETING:-a:-b} $${X:-y}"}).run("Hi.")
    assert model.requests[0].messages[0].content == f"{read} ${{X:-y}}"


@pytest.mark.parametrize(
    "limits", [None, {"tokens_per_day": None, "per_user": {"usd_per_day": None}}]
)
def test_an_empty_column_in_a_tenants_table_inherits_or_leaves_out(tmp_path, limits):
    keys = []

    class Host:
        @ciel.hookimpl
        def ciel_tenant_source(self):
            return lambda _: {"model": {"api_key": None}, "limits": limits, "mcp": {"faq": None}}

        @ciel.hookimpl
        def ciel_provider(self, api_key):
            keys.append(api_key)
            return ScriptedProvider("Hi.")

    config = {
        "model": {"name": "own:small", "api_key": "the-common-key"},
        "limits": {"tokens_per_day": 100_000},
        "ledger": {"url": tmp_path / "ciel.db"},
    }
    with ciel.Agent(config=config, plugins=[Host(), "mcp"]) as agent:
        assert agent.run("Hi.", tenant_id="acme").faults == {}
        assert agent.toolbox.limits(tenant_id="acme").tokens_per_day == 100_000
    assert keys == ["the-common-key"]

import datetime as dt

import pytest

import ciel
from ciel.runtime import DefaultToolDispatcher, ToolProvider
from ciel.runtime.tools import ToolRegistry
from ciel.runtime.tools_builtins import register_builtin_tools
from support_toolsets import Caller, Site, serving

FIVE = ["datetime", "echo", "file_read", "http_get", "shell"]


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """The toolset with no configuration."""
    monkeypatch.chdir(tmp_path)
    with ciel.Toolbox(toolsets=["builtins"]) as toolbox:
        yield Caller(toolbox)


def test_exactly_five_tools_with_the_specified_arguments(tools):
    required = {s.name: s.parameters.get("required", []) for s in tools.toolbox.specs()}
    assert required == {
        "datetime": [],
        "echo": ["text"],
        "file_read": ["path"],
        "http_get": ["url"],
        "shell": ["command"],
    }


def test_useful_and_safe_with_no_configuration(tools, tmp_path):
    (tmp_path / "host.txt").write_text("CANARY")
    assert tools.result("echo", text="¡hola!").text == "¡hola!"
    tools.ok("shell", command="echo made > a.txt; ln -s $PWD/a.txt link")
    assert tools.ok("file_read", path="link")["content"] == "made\n"
    assert "outside" in tools.refusal("file_read", path="../../host.txt")
    with serving(Site()) as site:
        assert "allow_private" in tools.refusal("http_get", url=site.url)


def test_datetime(tools):
    before = dt.datetime.now(dt.UTC).replace(microsecond=0)
    now = dt.datetime.fromisoformat(tools.ok("datetime"))
    assert before <= now <= dt.datetime.now(dt.UTC)
    assert now.utcoffset() == dt.timedelta()
    assert tools.ok("datetime", timezone="Asia/Kolkata", format="ISO 8601").endswith("+05:30")
    assert tools.ok("datetime", timezone="america/lima", format="año %z") == "año -0500"
    assert tools.ok("datetime", timezone="UTC+2", format="%z") == "+0200"
    assert tools.ok("datetime", timezone="-03:30", format="%z %%s") == "-0330 %s"
    seconds = int(tools.ok("datetime", timezone="Pacific/Chatham", format="%s"))
    assert before.timestamp() <= seconds <= dt.datetime.now(dt.UTC).timestamp()


@pytest.mark.parametrize(
    ("arguments", "mend"),
    [
        ({"timezone": "Madrid"}, "Europe/Madrid"),
        ({"timezone": "America/New Yrok"}, "America/New_York"),
        ({"timezone": "../zone"}, "IANA name"),
        ({"timezone": "Europe"}, "IANA name"),
        ({"format": "YYYY-MM-DD"}, "%Y-%m-%d"),
        ({"format": "%999999999Y"}, "%Y-%m-%d"),
    ],
)
def test_datetime_says_how_to_mend_its_arguments(tools, arguments, mend):
    assert mend in tools.refusal("datetime", **arguments)


@pytest.mark.anyio
async def test_registered_tools_follow_their_own_toolsets_settings(tmp_path):
    registry = ToolRegistry(default_toolset="builtins")
    register_builtin_tools(registry)
    (tmp_path / "a.txt").write_text("from the file root")
    settings = {
        "file": {"root": str(tmp_path)},
        "shell": {"root": str(tmp_path / "shell")},
        "http": {"allow_private": ["127.0.0.1"]},
    }
    provider = ToolProvider(registry=registry, config={"settings": settings})
    dispatcher = DefaultToolDispatcher(provider=provider, default_toolset="builtins")

    async def call(name, **arguments):
        result = await dispatcher.dispatch(name=name, arguments=arguments, tenant_id="acme")
        assert result.error is None, result.error
        return result.data

    assert await call("echo", text="hi") == "hi"
    assert (await call("file_read", path="a.txt"))["content"] == "from the file root"
    await call("shell", command="touch made")
    assert (tmp_path / "shell/made").exists()
    with serving(Site()) as site:
        assert (await call("http_get", url=site.add("/", b"page")))["body"] == "page"


@pytest.mark.parametrize("order", [1, -1])
def test_enabling_all_four_toolsets_is_no_clash(order):
    with ciel.Toolbox(toolsets=["builtins", "file", "http", "shell"][::order]) as toolbox:
        names = sorted(spec.name for spec in toolbox.specs())
    others = ["file_edit", "file_list", "file_search", "file_write", "http_request"]
    assert names == sorted(FIVE + others)


def test_the_guard_lets_reads_and_known_paths_pass_and_asks_for_every_command(tmp_path):
    roots = {"root": str(tmp_path)}
    config = {
        "guard": {"known": ["notes.txt", "true"]},
        "settings": {"file": roots, "shell": roots},
    }
    with ciel.Toolbox(toolsets=["builtins", "file"], config=config) as toolbox:
        assert toolbox.call("file_write", {"path": "notes.txt", "content": "a"}).error is None
        assert toolbox.call("file_read", {"path": "notes.txt"}).error is None
        assert toolbox.call("echo", {"text": "a"}).error is None
        edit = {"old_text": "a", "new_text": "b"}
        assert toolbox.call("file_edit", {"path": "notes.txt", **edit}).error is None
        assert toolbox.call("file_edit", {"path": "b.txt", **edit}).error_kind == "denied"
        assert toolbox.call("file_write", {"path": "b.txt", "content": "a"}).error_kind == "denied"
        assert toolbox.call("shell", {"command": "true"}).error_kind == "denied"

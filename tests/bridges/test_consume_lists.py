"""A server's list of tools: wrong entries, paging and changes."""

import json
import time
from pathlib import Path

import pytest

import ciel
from ciel.testing import ScriptedProvider, tool_call
from support import run
from support_bridges import SERVE, SERVERS, journal
from support_waiting import until

OBJECT = {"type": "object"}
NUMBER = {"properties": {"n": {"type": "integer"}}}


def tool(name, schema=OBJECT, **rest):
    return {"name": name, "inputSchema": schema, **rest}


def page(*tools, cursor=None):
    listed = [tool(entry) if isinstance(entry, str) else entry for entry in tools]
    return {"tools": listed, "nextCursor": cursor}


def offer(first, others=()):
    Path("draft.json").write_text(json.dumps({"first": first, **dict(others)}))
    Path("draft.json").replace("pages.json")


def names(toolbox, **caller):
    return [spec.name for spec in toolbox.specs(**caller)]


def test_a_tool_whose_meaning_is_plain_is_repaired(scripted, way):
    repairable = [
        tool("untyped", NUMBER),
        tool("nullable", {"type": ["object", "null"], **NUMBER}),
        tool("from_go", {"type": "object", "properties": None, "required": None}),
        tool("from_php", {"type": "object", "properties": []}),
        tool("empty", {}),
        {"name": "bare"},
        tool("odd_extras", description=7, annotations="none", outputSchema=[], icons=3),
        tool("vague", annotations={"readOnlyHint": "no"}),
    ]
    offer(page(*repairable))
    toolbox = scripted(*way)
    assert names(toolbox) == [entry["name"] for entry in repairable]
    assert toolbox.faults() == {}
    assert not any(found.read_only for found in toolbox.tools())
    assert toolbox.call("untyped", {"n": 1}).error is None
    assert toolbox.call("untyped", {"n": "one"}).error_kind == "invalid_arguments"


def test_a_wrong_tool_is_left_out_alone_and_reported(scripted, way):
    wrong = [
        tool("textual", "object"),
        tool("scalar", {"type": "string"}),
        tool("dangling", {"properties": {"a": {"$ref": "#/no"}}}),
        tool("listed", {"type": "object", "properties": ["a"]}),
        tool("twin", description="One."),
        tool("twin", description="Another."),
    ]
    offer(page("before", *wrong, None, {"name": 5}, tool("ignored", 5), "after"))
    toolbox = scripted(*way, exclude=["ignored"], config={"approval": ["scalar"]})
    assert names(toolbox) == ["before", "after"]
    fault = toolbox.faults()["scripted"]
    assert all(f"Its tool {entry['name']!r} is left out" in fault for entry in wrong)
    assert "A tool on page 1 has no name" in fault
    assert "ignored" not in fault
    assert toolbox.call("after").error is None


@pytest.mark.slow
def test_ciel_check_shows_a_tool_that_is_left_out(in_an_empty_folder):
    offer(page("fine", tool("scalar", {"type": "string"})))
    server = f"command = '{SERVE[0]}'\nargs = ['{SERVERS / 'scripted.py'}']"
    Path("ciel.toml").write_text(f"[mcp.scripted]\n{server}\n")
    checked = run(*SERVE[:3], "check", check=False)
    assert "'scalar' is left out" in " ".join((checked.stdout + checked.stderr).split())


def test_arguments_are_copied_to_the_headers_that_a_tool_asks_for(scripted):
    def mirrored(header):
        return {"properties": {"region": {"type": "string", "x-mcp-header": header}}}

    offer(page(tool("right", mirrored("Region")), tool("wrong", mirrored("Re gion"))))
    toolbox = scripted("--http", "--newer")
    assert toolbox.call("right", {"region": "eu"}).error is None
    assert "region:eu" in journal()
    assert "'wrong' is left out" in toolbox.faults()["scripted"]


@pytest.mark.parametrize(
    ("first", "others", "expected", "fault"),
    [
        (page("a", cursor=""), {"": page("b")}, "ab", ""),
        (page(cursor="2"), {"2": page("a", cursor=3), "3": page("b")}, "ab", ""),
        (page("a", cursor=""), {"": page("a", cursor="")}, "a", ""),
        (page("a", cursor=""), {}, "a", ""),
        (page("a", cursor="2"), {"2": page("b", cursor="2")}, "ab", "repeats a page"),
        (page("a", cursor="2"), {"2": {"code": -32603, "message": "Broken"}}, "a", "Broken"),
        (page("a", cursor="2"), {"2": {"tools": 5, "nextCursor": "3"}, "3": page("c")}, "ac", "2"),
        (page(*map(str, range(10_001))), {}, None, "over 10,000 tools"),
    ],
    ids=[
        "empty cursor",
        "empty page and numeric cursor",
        "empty cursor starts again",
        "empty cursor is refused",
        "cycle",
        "page fails",
        "page is wrong",
        "too many",
    ],
)
def test_paging(scripted, first, others, expected, fault):
    offer(first, others)
    toolbox = scripted(tools=None if expected else ["0"])
    assert names(toolbox) == list(expected or "0")
    assert fault in toolbox.faults().get("scripted", "")
    assert bool(fault) == bool(toolbox.faults())


def test_a_list_that_was_cut_short_is_read_again(scripted, monkeypatch):
    monkeypatch.setattr("ciel_bridges._consume.changes.RETRY_SECONDS", 0.1)
    offer(page("a", cursor="2"))
    toolbox = scripted()
    assert names(toolbox) == ["a"]
    offer(page("a", cursor="2"), {"2": page("b")})
    until(lambda: names(toolbox) == ["a", "b"])


def test_a_changed_list_is_read_again_and_policy_applies_to_it(scripted, way):
    offer(page("change", "old"))
    policy = {"deny": ["erase"], "approval": ["pay"], "roles": {"admin": ["audit"]}}
    toolbox = scripted(*way, "--changing", config=policy)
    assert names(toolbox) == ["change", "old"]
    until(lambda: "listening" in journal())
    offer(page("change", "erase", "pay", "audit", "new"))
    assert names(toolbox) == ["change", "old"]
    assert journal().count("list") == 1

    toolbox.call("change", {"announce": True})
    until(lambda: names(toolbox) == ["change", "pay", "new"])
    kinds = [toolbox.call(name).error_kind for name in ("old", "erase", "audit", "pay", "new")]
    assert kinds == ["unknown_tool", "unknown_tool", "unknown_tool", "denied", None]
    assert journal().count("start") == 1


def test_the_next_turn_of_a_run_has_the_new_tools(scripted):
    offer(page("enable"))
    toolbox = scripted()
    toolbox.specs()
    offer(page("enable", "new"))
    model = ScriptedProvider(tool_call("enable", announce=True), tool_call("new"), "Done.")
    response = ciel.Agent(provider=model, toolbox=toolbox).run("Go.")
    assert [result.error for result in response.tool_results] == [None, None]


def test_a_storm_of_announcements_causes_few_listings(scripted, way):
    toolbox = scripted(*way, "--changing")
    toolbox.specs()
    until(lambda: "listening" in journal())
    began = time.monotonic()
    for _ in range(30):
        assert toolbox.call("write", {"announce": True, "times": 50}).error is None
    assert journal().count("list") <= 6 + (time.monotonic() - began) / 2


@pytest.mark.slow
def test_the_last_change_of_a_storm_is_not_lost(scripted):
    toolbox = scripted()
    for number in range(10):
        offer(page("write", f"tool{number}"))
        toolbox.call("write", {"announce": True})
    until(lambda: names(toolbox) == ["write", "tool9"])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--http",)])
def test_a_subscription_that_ends_is_renewed_and_the_list_is_read_again(scripted, flags):
    toolbox = scripted(*flags, "--newer", "--changing")
    toolbox.specs()
    offer(page("write", "new"))
    toolbox.call("write", {"unsubscribe": True})
    until(lambda: names(toolbox) == ["write", "new"])
    until(lambda: journal().count("listening") == 2)


def test_one_tenants_announcement_does_not_list_anothers_server(scripted):
    toolbox = scripted(config={"tenants": {"acme": {}, "globex": {}}})
    assert names(toolbox, tenant_id="acme") == names(toolbox, tenant_id="globex")
    offer(page("write"))
    toolbox.call("write", {"announce": True}, tenant_id="acme")
    until(lambda: names(toolbox, tenant_id="acme") == ["write"])
    assert names(toolbox, tenant_id="globex") == ["write", "read"]

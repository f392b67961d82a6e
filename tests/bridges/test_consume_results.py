"""What a server answers, and whether a call without a result may have taken effect."""

import base64
import concurrent.futures
import json
import logging
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ciel
from ciel.testing import ScriptedProvider, tool_call
from ciel_bridges import mcp_app, mcp_toolset
from support_bridges import hosted, journal
from support_waiting import until

PNG = b"\x89PNG\r\n\x1a\n" + bytes(24)
IMAGE = {"type": "image", "data": base64.b64encode(PNG).decode(), "mimeType": "image/png"}
BOARDS = {"boards": [{"name": "Año"}, {"name": "Sales"}]}


def text(value):
    return {"type": "text", "text": value}


def reply(toolbox, *content, **rest):
    return toolbox.call("write", {"result": {"content": list(content), **rest}})


def test_the_model_reads_both_the_text_and_the_structure(scripted, way):
    toolbox = scripted(*way)
    both = f"Found 2 boards.\n{json.dumps(BOARDS, ensure_ascii=False)}"
    result = reply(toolbox, text("Found 2 boards."), structuredContent=BOARDS)
    assert (result.text, result.metadata) == (both, {"structured_content": BOARDS})
    assert (
        reply(toolbox, text("Found 2 boards."), structuredContent=BOARDS, isError=True).error
        == both
    )
    assert reply(toolbox, text("Two."), structuredContent=[1, 2]).text == "Two.\n[1, 2]"
    assert toolbox.call("write", {"result": {"structuredContent": BOARDS}}).data == BOARDS

    shown = reply(toolbox, text("Look."), IMAGE, structuredContent={"id": 77, "png": IMAGE["data"]})
    assert shown.media == (ciel.Media(PNG, "image/png"),)
    assert "77" in shown.text
    assert IMAGE["data"] not in shown.text


def test_a_structure_that_the_text_repeats_is_not_read_twice(scripted):
    toolbox = scripted()
    for texts, structured in [
        (["Found one.", '{"a": 1}'], {"a": 1}),
        (["hello"], {"result": "hello"}),
        (["hello"], {"content": "hello"}),
        (["hello"], {"content": [text("hello")]}),
        (["3"], {"result": 3}),
        (["a", '{"b": 1}'], {"result": ["a", {"b": 1}]}),
    ]:
        result = reply(toolbox, *map(text, texts), structuredContent=structured)
        assert result.text == "\n".join(texts)


def test_a_secret_in_the_structure_is_masked(scripted):
    toolbox = scripted(env={"API_KEY": 'open"sesame'})
    result = reply(toolbox, text("Here."), structuredContent={"key": 'open"sesame'})
    assert result.text == 'Here.\n{"key": "[secret]"}'


def test_a_wrong_block_costs_only_itself(scripted, way):
    toolbox = scripted(*way)
    for wrong in ({"type": "video"}, {"type": "text"}, text(5), {"type": "resource"}, None, 7):
        result = reply(toolbox, text("Before."), wrong, text("After."))
        assert result.text == "Before.\n[A part of the result could not be read.]\nAfter."
    unlabelled = {"type": "image", "data": IMAGE["data"], "annotations": {"priority": 9}}
    assert reply(toolbox, unlabelled).media == (ciel.Media(PNG, "image/png"),)
    assert toolbox.call("write", {"result": {"content": None}}).error is None


def test_a_wrong_notification_costs_only_itself(scripted, way, caplog):
    wrong = [
        "not JSON",
        '{"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": 5}}',
        '{"jsonrpc": "2.0", "method": "notifications/progress", "params": [1]}',
        '{"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progress": "x"}}',
        '{"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": {}}}',
        '{"jsonrpc": "2.0", "method": ["x"]}',
        '{"jsonrpc": "2.0", "method": "notifi',
        '{"level": "info", "id": $ID}',
        "[]",
    ]
    with caplog.at_level(logging.WARNING):
        assert scripted(*way).call("write", {"before": wrong}).error is None
    assert caplog.text == ""


def test_an_answer_that_is_only_written_loosely_is_read(scripted, way):
    toolbox = scripted(*way)
    answer = '{"jsonrpc": "2.0", "id": $ID, "result": {"content": [{"text": "TEXT"}]}}'
    for raw, expected in [
        (answer.replace("TEXT", "cut \\ud83d"), "cut ?"),
        (answer.replace("TEXT", "a\tb"), "a\tb"),
        (answer.replace('"jsonrpc": "2.0", ', ""), "TEXT"),
        (answer.replace('"id"', '"error": null, "id"'), "TEXT"),
        (f"Saving... {answer}", "TEXT"),
    ]:
        assert toolbox.call("write", {"raw": raw}).text == expected


def test_a_write_without_a_result_has_an_unknown_outcome_and_a_read_fails(scripted, way):
    toolbox = scripted(*way)
    for arguments in [
        {"error": {"code": -32603, "message": "Internal error"}},
        {"error": {"code": -32000, "message": "Upstream failed"}},
        {"error": {"code": -32602, "message": "Output validation error: no structure"}},
        {"error": "broken"},
        {"result": {"content": 5}},
        {"result": {"content": [{"type": "video"}]}},
        {"result": {}},
        {"result": "done"},
        {"raw": '{"jsonrpc": "2.0", "id": $ID, "result": {"content": ['},
    ]:
        written = toolbox.call("write", arguments)
        assert (written.error_kind, "Check the call's effect" in written.error) == (
            "outcome_unknown",
            True,
        ), arguments
        assert toolbox.call("read", arguments).error_kind == "failed"
    assert journal().count("start") == 1


def test_a_call_that_is_refused_before_it_runs_fails(scripted, way):
    toolbox = scripted(*way)
    for code in (-32600, -32601, -32602):
        refused = toolbox.call("write", {"error": {"code": code, "message": "Not today"}})
        assert (refused.error_kind, "refused. Not today" in refused.error) == ("failed", True)


def test_a_server_that_asks_for_input_fails_the_call(scripted):
    form = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
    question = {"sure": {"method": "elicitation/create", "params": form}}
    asking = {"resultType": "input_required", "inputRequests": question}
    result = scripted("--newer").call("write", {"result": asking})
    assert (result.error_kind, "asked for input" in result.error) == ("failed", True)


def test_what_each_http_status_means(scripted):
    toolbox = scripted("--http")
    kinds = dict.fromkeys([401, 403, 413, 429], "failed")
    kinds |= dict.fromkeys([200, 202, 408, 500, 502, 503, 504], "outcome_unknown")
    assert {code: toolbox.call("write", {"status": code}).error_kind for code in kinds} == kinds
    garbled = {"status": 200, "kind": "application/json", "body": "<html>"}
    assert toolbox.call("write", garbled).error_kind == "outcome_unknown"
    body = '{"jsonrpc": "2.0", "id": 1, "error": {"code": -32602, "message": "No."}}'
    crashed = {"status": 500, "kind": "application/json", "body": body}
    assert toolbox.call("write", crashed).error_kind == "outcome_unknown"
    assert journal().count("start") == 1
    assert toolbox.call("write", {"status": 400}).error_kind == "failed"
    assert toolbox.call("write").error is None
    assert journal().count("start") == 2  # A 400 often means that the session is forgotten.


def test_hide_errors_hides_what_a_server_did_not_word_for_the_model(scripted, caplog):
    toolbox = scripted(config={"hide_errors": True})
    broken = toolbox.call("write", {"error": {"code": -32603, "message": "SELECT * FROM pay"}})
    assert (broken.error_kind, "SELECT" in broken.text) == ("outcome_unknown", False)
    assert broken.error.removesuffix(".").split()[-1] in caplog.text
    assert "SELECT * FROM pay" in caplog.text
    refused = toolbox.call("write", {"error": {"code": -32602, "message": "n is too large"}})
    assert "n is too large" in refused.error
    assert reply(toolbox, text("No such order."), isError=True).error == "No such order."


@pytest.mark.slow
def test_a_flood_of_notifications_is_read_at_a_limited_rate(scripted, monkeypatch):
    monkeypatch.setattr("ciel_bridges._consume.reader.UNASKED_PER_SECOND", 4000)
    report = '{"jsonrpc": "2.0", "method": "notifications/progress", "params": PARAMS}'
    report = report.replace("PARAMS", '{"progressToken": $ID, "progress": 1}')
    toolbox, began = scripted(), time.monotonic()
    assert toolbox.call("write", {"before": ["noise"], "times": 4000}).error is None
    assert time.monotonic() - began >= 0.5  # Only the first 2,000 are free.

    monkeypatch.setattr("ciel_bridges._consume.reader.UNASKED_PER_SECOND", 1e9)
    toolbox, heard, began = scripted(), [], time.monotonic()
    toolbox.call(
        "write", {"before": [report], "times": 5000}, on_progress=lambda *r: heard.append(r)
    )
    assert 0 < len(heard) <= 501 + 100 * (time.monotonic() - began)


@pytest.mark.slow
def test_a_server_that_floods_a_pipe_must_wait(scripted, monkeypatch):
    monkeypatch.setattr("ciel_bridges._consume.stdio._ERROR_BYTES_PER_SECOND", 2_000_000)
    monkeypatch.setattr("ciel_bridges._consume.reader.UNASKED_PER_SECOND", 2000)
    for flood in ({"log": 2_500_000}, {"before": ["x" * 1000], "times": 1800}):
        toolbox, answers = scripted(), journal().count("answering")
        toolbox.specs()
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            began = time.monotonic()
            thread.submit(toolbox.call, "write", flood)
            until(lambda answers=answers: journal().count("answering") > answers)
            assert time.monotonic() - began >= 0.3


values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 9) | st.sampled_from(["image", "text", "a/b", "="]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "text", "data", "mimeType", "resource", "blob", "result"]),
            inner,
        )
    ),
    max_leaves=8,
)


@pytest.mark.slow
def test_no_result_is_an_exception_or_ends_the_session(scripted):
    toolbox = scripted()

    @settings(max_examples=100, suppress_health_check=list(HealthCheck))
    @given(
        st.dictionaries(
            st.sampled_from(["content", "structuredContent", "isError", "_meta"]), values
        )
    )
    def check(result):
        assert toolbox.call("write", {"result": result}).exception is None

    check()
    assert journal().count("start") == 1


@pytest.mark.slow
def test_the_kinds_of_a_ciel_server_are_kept_and_a_run_waits_for_its_approval(tmp_path):
    from ciel_ledger import Ledger

    paid = []

    @ciel.tool(approval=True)
    def pay() -> str:
        paid.append(1)
        return "Paid."

    @ciel.tool(timeout=0.05)
    def stall() -> None:
        time.sleep(2)

    @ciel.tool
    def render() -> str:
        return ciel.Deferred()

    theirs, ours = (Ledger(f"sqlite:///{tmp_path}/{name}.db") for name in ("theirs", "ours"))
    with hosted(mcp_app(ciel.Toolbox(tools=[pay, stall, render], plugins=[theirs]))) as url:
        model = ScriptedProvider(tool_call("pay"), "Done.")
        with ciel.Toolbox(toolsets=[mcp_toolset("bank", url=url)], plugins=[ours]) as toolbox:
            assert toolbox.call("stall").error_kind == "outcome_unknown"
            assert toolbox.call("pay").error_kind == "approval_pending"
            agent = ciel.Agent(provider=model, toolbox=toolbox)
            waiting = agent.run("Pay.")
            assert waiting.pending
            assert agent.resume(waiting.run_id).pending
            [approval] = theirs.pending()
            theirs.approve(approval.id, by="finance")
            assert agent.resume(waiting.run_id).text == "Done."
            deferred = toolbox.call("render")
            assert deferred.error_kind == "outcome_unknown"
            assert deferred.text.endswith(
                f"not repeat the call. Its pending id is {theirs.pending()[0].id}."
            )
    assert paid == [1]
    theirs.close()
    ours.close()

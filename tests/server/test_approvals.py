"""Who may see and decide what, and how a decision resumes its run."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pydantic
import pytest

import ciel
from ciel.testing import ScriptedProvider, tool_call
from support_server import SECRET, Planner, plan, refund_of, tools_in
from support_waiting import until


def inbox(person, **query):
    return [each["id"] for each in person.get("/api/approvals", **query)["items"]]


def test_eight_simultaneous_approvals_pay_once(desk):
    run_id, approval = desk.ana.ask(refund_of())
    managers = [desk.person(f"manager-{number}", "manager") for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda m: m.post(f"/api/approvals/{approval}/approve"), managers))
    assert len({answer["decided_by"] for answer in answers}) == 1
    assert desk.ana.turn(run_id, "done")["parts"][-1]["text"] == "Result: refunded 49"
    assert [effect["cents"] for effect in desk.effects()] == [49]
    assert len(desk.ledger.requests(tenant_id=desk.tenant)) == 2


def test_a_resumed_call_is_the_requesters_and_never_the_approvers(desk):
    run_id = desk.ana.say(plan(refund_of(), ("payroll", {})))["run_id"]
    desk.manager.post(f"/api/approvals/{inbox(desk.manager)[0]}/approve")
    turn = desk.ana.turn(run_id, "done")
    assert [(e["user"], e["roles"]) for e in desk.effects()] == [("ana", ["customer"])]
    assert turn["parts"][3]["error_kind"] == "unknown_tool"


def test_chatting_does_not_imply_approving(desk):
    _, approval = desk.ana.ask(refund_of())
    path = f"/api/approvals/{approval}"
    # The default role counts only for tools without a rule, and "self" is not a role.
    strangers = [desk.bob, desk.outsider, desk.person("x", "approver"), desk.person("y", "self")]
    for action in ("approve", "deny"):
        for person in (desk.ana, desk.auditor):
            person.post(f"{path}/{action}", 403)
        for person in strangers:
            person.post(f"{path}/{action}", 404)
    for person in strangers:
        assert person.get(path, 404) == person.get("/api/approvals/0123456789abcdef", 404)
        assert approval not in inbox(person) + inbox(person, status="all")
    viewers = [desk.ana, desk.auditor, desk.manager]
    assert [person.get(path)["can_decide"] for person in viewers] == [False, False, True]
    assert [inbox(person, can_decide=True) for person in viewers] == [[], [], [approval]]
    assert desk.effects() == []


def test_self_is_the_user_who_asked_and_the_default_role_is_approver(desk):
    run_id, own = desk.ana.ask(("note_address", {"street": "Elm"}))
    desk.person("bob", "self", "approver").post(f"/api/approvals/{own}/approve", 404)
    desk.ana.post(f"/api/approvals/{own}/approve")
    desk.ana.turn(run_id, "done")
    _, unruled = desk.ana.ask(("charge", {"card": "4111", "cents": 1}))
    desk.manager.post(f"/api/approvals/{unruled}/approve", 404)
    desk.person("pat", "approver").post(f"/api/approvals/{unruled}/approve")


def test_a_name_comes_before_a_pattern_and_a_longer_pattern_before_a_shorter(open_desk):
    rules = {"*": ["any"], "note_*": ["notes"], "ref*****": ["pattern"], "refund": []}
    tools = open_desk(server={"approvers": rules}).ana.get("/api/tools")["tools"]
    found = {tool["name"]: tool["approvers"] for tool in tools}
    assert (found["charge"], found["note_address"], found["refund"]) == (["any"], ["notes"], [])


def test_records_of_another_user_or_tenant_do_not_exist(desk):
    picture = [{"mime_type": "image/png", "data": "AAAA"}]
    run_id = desk.ana.say(plan(("look", {"order": "A1"})), attachments=picture)["run_id"]
    of_run = [f"/api/runs/{run_id}", f"/api/runs/{run_id}/attachments/0"]
    for person in (desk.bob, desk.manager, desk.outsider, desk.person("")):
        for path in [*of_run, "/api/sessions/s", "/api/sessions/s?user=ana"]:
            person.get(path, 404)
        for path in ("/api/runs", "/api/sessions", "/api/audit", f"/api/audit?run_id={run_id}"):
            assert person.get(path)["items"] == []
        assert person.get("/ai-sdk/s/messages") == []
    for path in ("/api/runs", "/api/sessions", "/api/audit", "/api/usage"):
        desk.bob.get(path, 404, user="ana")
        assert desk.auditor.get(path, user="ana")["items"]
    desk.bob.get("/api/sessions", 403, everyone=True)
    desk.person("").get("/api/usage", 403)
    assert desk.auditor.get("/api/sessions")["items"] == []
    assert desk.auditor.get("/api/sessions", everyone=True)["items"][0]["user"] == "ana"


def test_an_approver_sees_the_conversation_up_to_the_request_and_no_further(desk):
    picture = [{"mime_type": "image/png", "data": "AAAA"}]
    desk.ana.say("It came broken.", attachments=picture)
    _, approval = desk.ana.ask(refund_of())
    later = desk.ana.say("Something private.", attachments=picture)["run_id"]
    detail = desk.manager.get(f"/api/approvals/{approval}")
    earlier, _ = detail["conversation"]
    assert earlier["prompt"]["text"] == "It came broken."
    assert detail["schema"]["required"] == ["order", "cents"]
    url = earlier["prompt"]["attachments"][0]["url"]
    assert desk.manager.request("GET", url).content == bytes(3)
    desk.bob.get(url, 404)
    desk.manager.get(url.replace(earlier["run_id"], later), 404)


def test_an_approver_sees_masked_arguments_and_an_edit_keeps_their_values(desk):
    approver, card = desk.person("pat", "approver"), "4111111111111111"
    run_id, approval = desk.ana.ask(("charge", {"card": card, "cents": 900}))
    detail = approver.get(f"/api/approvals/{approval}")
    assert card not in str([detail["arguments"], detail["conversation"][0]["parts"]])
    assert detail["conversation"][0]["parts"][1]["arguments"] == detail["arguments"]
    approver.post(
        f"/api/approvals/{approval}/approve", arguments=detail["arguments"] | {"cents": 5}
    )
    desk.ana.turn(run_id, "done")
    assert [(effect["card"], effect["cents"]) for effect in desk.effects("charge")] == [(card, 5)]


def test_an_edit_that_the_tool_would_refuse_decides_nothing(desk):
    run_id, approval = desk.ana.ask(refund_of())
    path = f"/api/approvals/{approval}/approve"
    for edit in ({"cents": -1}, {"cents": "lots"}, {"colour": "red"}, {"order": "[secret]"}):
        assert next(iter(edit)) in desk.manager.post(path, 422, arguments=edit)["error"]["message"]
    assert desk.manager.post(path, arguments={"cents": 20})["edited_arguments"]["cents"] == 20
    desk.manager.post(path, 409, arguments={"cents": 30})
    desk.manager.post(f"/api/approvals/{approval}/deny", 409)
    desk.ana.turn(run_id, "done")
    assert [effect["cents"] for effect in desk.effects()] == [20]


def test_a_denial_tells_the_model_why(desk):
    run_id, approval = desk.ana.ask(refund_of())
    desk.manager.post(f"/api/approvals/{approval}/deny", reason="Too late.")
    assert "Too late." in desk.ana.turn(run_id, "done")["parts"][-1]["text"]
    assert desk.effects() == []


def test_a_repeat_shows_the_approval_that_it_repeats(desk):
    run_id, first = desk.ana.ask(refund_of())
    desk.manager.post(f"/api/approvals/{first}/approve")
    desk.ana.turn(run_id, "done")
    _, second = desk.ana.ask(refund_of())
    assert desk.manager.get(f"/api/approvals/{second}")["repeated"]["id"] == first


def test_a_deferred_result_is_completed_and_never_approved(desk):
    run_id, id = desk.ana.ask(("export", {}))
    clerk, path = desk.person("cy", "clerk"), f"/api/approvals/{id}"
    assert clerk.get("/api/approvals", kind="result")["items"][0]["data"] == {"job": 7}
    assert inbox(clerk, kind="approval") == []
    clerk.post(f"{path}/approve", 409)
    clerk.post(f"{path}/complete", 422)
    clerk.post(f"{path}/complete", 422, output=1, error="both")
    desk.ana.post(f"{path}/complete", 403, output="forged")
    assert clerk.post(f"{path}/complete", output="42 rows")["status"] == "completed"
    assert desk.ana.turn(run_id, "done")["parts"][-1]["text"] == "Result: 42 rows"


def test_approvals_of_one_reply_are_decided_one_by_one(desk):
    run_id = desk.ana.say(plan([refund_of(1), refund_of(2), refund_of(3)]))["run_id"]
    first = desk.manager.get("/api/approvals", limit=2)
    ids = [each["id"] for each in first["items"]] + inbox(desk.manager, cursor=first["next"])
    desk.manager.post(f"/api/approvals/{ids[0]}/approve")
    until(desk.effects)
    desk.ana.turn(run_id, "waiting")
    for id in ids[1:]:
        desk.manager.post(f"/api/approvals/{id}/approve")
    desk.ana.turn(run_id, "done")
    assert sorted(effect["cents"] for effect in desk.effects()) == [1, 2, 3]


def test_a_result_that_comes_after_later_messages_joins_its_own_turn(desk):
    run_id, approval = desk.ana.ask(refund_of())
    desk.ana.say("Any news?")
    desk.manager.post(f"/api/approvals/{approval}/approve")
    desk.ana.turn(run_id, "done")
    first, second = desk.ana.get("/api/sessions/s")["items"]
    assert (first["parts"][1]["output"], len(first["parts"])) == ("refunded 49", 3)
    assert len(second["parts"]) == 1


def test_a_decision_by_another_program_resumes_the_run(desk):
    run_id, approval = desk.ana.ask(refund_of())
    desk.ledger.approve(approval, tenant_id=desk.tenant, by="someone at a terminal")
    desk.ana.turn(run_id, "done")
    assert len(desk.effects()) == 1


def test_a_decision_made_while_no_server_ran_resumes_the_run_without_a_request(open_desk):
    before = open_desk()
    _, approval = before.ana.ask(refund_of())
    before.close()
    before.ledger.approve(approval, tenant_id="acme", by="mia")
    assert [effect["user"] for effect in until(open_desk().effects)] == ["ana"]


def test_an_expired_approval_ends_its_run(open_desk, tmp_path):
    desk = open_desk(ledger={"url": f"sqlite:///{tmp_path}/ciel.db", "approval_ttl": "1s"})
    call = desk.ana.turn(desk.ana.send(plan(refund_of())), "done")["parts"][1]
    assert (call["error_kind"], call["waits_for"][0]["status"]) == ("denied", "expired")
    desk.manager.post(f"/api/approvals/{call['waits_for'][0]['id']}/approve", 409)


def with_deps(request):
    tenant, user, roles = request.headers["authorization"].split()[1].split(":")
    return ciel.Caller(tenant, user=user, roles=roles.split(","), deps=f"wallet of {user}")


def test_a_resumed_run_gets_the_requesters_deps(open_desk):
    desk = open_desk(app={"authenticate": with_deps})
    _, approval = desk.ana.ask(refund_of())
    desk.manager.post(f"/api/approvals/{approval}/approve")
    assert [effect["deps"] for effect in until(desk.effects)] == ["wallet of ana"]


def test_after_a_restart_a_run_that_had_deps_waits_for_its_user(open_desk):
    before = open_desk(app={"authenticate": with_deps})
    run_id, approval = before.ana.ask(refund_of())
    before.close()
    desk = open_desk(app={"authenticate": with_deps})
    desk.manager.post(f"/api/approvals/{approval}/approve")
    assert desk.auditor.turn(run_id, "interrupted")["error"]["code"] == "needs_user"
    assert desk.effects() == []
    desk.ana.turn(run_id, "done")
    assert [effect["deps"] for effect in desk.effects()] == ["wallet of ana"]


def test_restore_gives_a_resumed_run_todays_roles_and_deps(open_desk):
    def restore(stored):
        return ciel.Caller(stored.tenant_id, user=stored.user, roles=[*stored.roles, "vip"], deps=7)

    desk = open_desk(app={"authenticate": with_deps, "restore": restore})
    _, approval = desk.ana.ask(refund_of())
    desk.manager.post(f"/api/approvals/{approval}/approve")
    assert [(e["roles"], e["deps"]) for e in until(desk.effects)] == [(["customer", "vip"], 7)]


@pytest.mark.parametrize(
    "restore",
    [lambda _: None, lambda _: ciel.Caller("acme", user="mia"), lambda _: 1 / 0],
    ids=["gone", "another user", "broken"],
)
def test_a_run_does_not_go_on_unless_restore_returns_its_user(open_desk, restore):
    desk = open_desk(app={"restore": restore})
    run_id, approval = desk.ana.ask(refund_of())
    desk.manager.post(f"/api/approvals/{approval}/approve")
    desk.auditor.turn(run_id, "interrupted")
    assert desk.effects() == []


@pytest.mark.parametrize("role", ["manager", "approver"])
def test_the_inbox_is_paged_past_what_its_reader_may_not_see(desk, monkeypatch, role):
    monkeypatch.setattr("ciel_server._api.approvals._SCAN_PAGE", 2)
    monkeypatch.setattr("ciel_server._api.approvals._SCAN_PAGES", 2)
    reader, seen = desk.person("pat", role), []
    decided = {"manager": refund_of(), "approver": ("charge", {"card": "4111", "cents": 1})}[role]
    address = ("note_address", {"street": "Elm"})
    for number, user in enumerate(["bob"] * 5 + ["ana", "pat", "bob", "ana"]):
        name, arguments = decided if user == "ana" else address
        caller = {"tenant_id": desk.tenant, "user": user, "idempotency_key": str(number)}
        id = desk.agent.toolbox.call(name, arguments, **caller).metadata["approval_id"]
        seen += [id] if user != "bob" else []
    for status, expected in {"pending": seen, "all": seen[::-1]}.items():
        pages = [reader.get("/api/approvals", status=status, limit=1)]
        while cursor := pages[-1]["next"]:
            pages.append(reader.get("/api/approvals", status=status, limit=1, cursor=cursor))
        assert [each["id"] for page in pages for each in page["items"]] == expected


def test_a_sub_agents_approval_rises_to_its_parents_turn(open_desk, tmp_path):
    helper = ciel.Agent(provider=Planner(tmp_path), tools=tools_in(tmp_path)[:1])
    desk = open_desk(tools=[helper.as_tool(name="delegate", description="Hand work on.")])
    run_id, approval = desk.ana.ask(("delegate", {"prompt": plan(refund_of())}))
    assert desk.manager.get(f"/api/approvals/{approval}")["tool"] == "refund"
    desk.manager.post(f"/api/approvals/{approval}/approve", arguments={"cents": 9})
    assert "refunded 9" in desk.ana.turn(run_id, "done")["parts"][1]["output"]
    nested = desk.ana.get(f"/api/runs/{run_id}")["timeline"][-2]["steps"]
    assert [step.get("tool") for step in nested] == ["refund", None]


def test_a_repeated_request_shares_its_approval_and_both_turns_go_on(desk):
    (first, approval), (second, again) = desk.ana.ask(refund_of()), desk.ana.ask(refund_of())
    assert [approval] == [again] == inbox(desk.manager)
    desk.manager.post(f"/api/approvals/{approval}/approve")
    desk.ana.turn(first, "done")
    desk.ana.turn(second, "done")
    assert len(desk.effects()) == 1


def test_a_secret_that_an_approver_types_reaches_only_the_tool(open_desk):
    @ciel.tool(approval=True)
    def unlock(door: int, pin: pydantic.SecretStr | None = None) -> bool:
        return pin.get_secret_value() == SECRET

    desk = open_desk(tools=[unlock])
    approver = desk.person("amy", "approver", "auditor")
    for session, call in enumerate(
        [("charge", {"card": "old", "cents": 5}), ("unlock", {"door": 1})]
    ):
        run_id, id = desk.ana.ask(call, session)
        name = "card" if call[0] == "charge" else "pin"
        decided = approver.post(f"/api/approvals/{id}/approve", arguments={name: SECRET})
        assert decided["edited_arguments"][name] == "[new secret]"
        turn = desk.ana.turn(run_id, "done")
        assert SECRET not in str([turn, approver.get(f"/api/approvals/{id}")])
    assert (desk.effects("charge")[0]["card"], turn["parts"][1]["output"][-4:]) == (SECRET, "true")
    assert SECRET not in str(
        [approver.get("/api/audit"), list(desk.ledger.export(tenant_id="acme"))]
    )


@pytest.mark.parametrize("given", [{"card": SECRET}, {"crad": SECRET}, {"card": [SECRET, 1]}])
def test_others_do_not_see_the_secret_of_an_invalid_call(desk, given):
    run_id = desk.ana.say(plan(("charge", given | {"cents": "many"})))["run_id"]
    call = desk.auditor.turn(run_id)["parts"][1]
    assert (call["error_kind"], call["arguments"]["cents"]) == ("invalid_arguments", "many")
    assert SECRET not in str([call, desk.auditor.get("/api/audit")])


def test_a_call_of_a_tool_that_only_a_sub_agent_has_can_be_edited(open_desk):
    @ciel.tool(approval=True)
    def credit(cents: int) -> int:
        return cents

    model = ScriptedProvider(tool_call(credit, cents=90), "Credited.")
    billing = ciel.Agent(provider=model, tools=[credit]).as_tool(
        name="billing", description="Pays."
    )
    desk = open_desk(tools=[billing])
    run_id, id = desk.ana.ask(("billing", {"prompt": "Credit it."}))
    approver, path = desk.person("amy", "approver"), f"/api/approvals/{id}/approve"
    for wrong in ({"cents": "few"}, {"cnets": 40}):
        approver.post(path, 422, arguments=wrong)
    approver.post(path, arguments={"cents": 40})
    desk.ana.turn(run_id, "done")
    assert model.requests[1].messages[-1].content.endswith("\n40")


def test_only_its_user_takes_a_request_back(desk):
    run_id, id = desk.ana.ask(refund_of())
    desk.auditor.post(f"/api/runs/{run_id}/cancel", 403)
    desk.ana.post(f"/api/runs/{run_id}/cancel", 204)
    assert "took the request back" in desk.ana.turn(run_id, "done")["parts"][-1]["text"]
    desk.manager.post(f"/api/approvals/{id}/approve", 409)


def test_an_edit_keeps_a_secret_whose_mask_the_tool_would_refuse(open_desk):
    @ciel.tool(approval=True)
    def unlock(door: int, pin: Annotated[pydantic.SecretStr, pydantic.Field(min_length=12)]):
        return [door, len(pin)]

    desk = open_desk(tools=[unlock])
    run_id, id = desk.ana.ask(("unlock", {"door": 1, "pin": SECRET}))
    approver, path = desk.person("amy", "approver"), f"/api/approvals/{id}/approve"
    assert "Allowed" not in approver.post(path, 422, arguments={"door": "x"})["error"]["message"]
    approver.post(path, arguments={"door": 2})
    assert desk.ana.turn(run_id, "done")["parts"][1]["output"].endswith(f"[2,{len(SECRET)}]")


def test_an_edit_waits_while_its_tool_may_be_out_of_reach(open_desk):
    def discover():
        raise ConnectionError

    @ciel.tool(approval=True)
    def wire(cents: int):
        """Send money."""

    _, id = open_desk(tools=[wire]).ana.ask(("wire", {"cents": 5}))
    approver = open_desk(sets=[ciel.Toolset("bank", discover=discover)]).person("amy", "approver")
    approver.post(f"/api/approvals/{id}/approve", 409, arguments={"cents": 4})

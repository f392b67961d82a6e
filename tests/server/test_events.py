"""Live updates."""

from support_server import plan, refund_of


def read_until(events, wanted, check=lambda data: True):
    """Return the events up to the first one of that name that passes the check."""
    seen = []
    for name, data in events:
        seen.append((name, data))
        if name == wanted and check(data):
            return seen
    raise AssertionError(f"The stream ended after {seen}.")


def has_status(status):
    return lambda data: data["status"] == status


def test_a_stream_loads_a_chat_and_then_follows_it(desk):
    desk.ana.say("earlier")
    call, release = desk.gate()
    with desk.ana.stream("/api/events?session_id=s") as events:
        (_, loaded), ready = read_until(events, "ready")
        assert (loaded["prompt"]["text"], ready[1]) == ("earlier", {"next": None})
        desk.ana.send(plan(call))
        assert any("halfway" in str(data) for _, data in events)
        release()
        _, done = read_until(events, "turn", has_status("done"))[-1]
    assert done["parts"] == desk.ana.get("/api/sessions/s")["items"][-1]["parts"]


def test_a_growing_turn_is_sent_as_parts(desk):
    (first, release), (second, finish) = desk.gate(), desk.gate()
    desk.ana.send(plan(first, second))
    with desk.ana.stream("/api/events?session_id=s") as events:
        read_until(events, "ready")
        release()
        _, last = read_until(events, "part", lambda data: data["index"] == 3)[-1]
        finish()
    assert last["part"]["arguments"] == second[1]


def test_two_servers_hear_of_each_others_approvals(open_desk):
    one, other = open_desk(), open_desk()
    with other.manager.stream("/api/events") as inbox:
        read_until(inbox, "ready")
        with one.ana.stream("/api/events?session_id=s") as chat:
            _, approval = one.ana.ask(refund_of())
            assert read_until(inbox, "inbox")[-1][1] == {"id": approval, "status": "pending"}
            other.manager.post(f"/api/approvals/{approval}/approve")
            _, turn = read_until(chat, "turn", has_status("done"))[-1]
    assert turn["parts"][-1]["text"] == "Result: refunded 49"


def test_a_stream_tells_nothing_of_other_users(desk):
    with desk.bob.stream("/api/events?session_id=s") as events:
        read_until(events, "ready")
        run_id, approval = desk.ana.ask(refund_of())
        _, own = desk.bob.ask(refund_of())
        seen = read_until(events, "inbox", lambda data: data["id"] == own)
    assert run_id not in str(seen)
    assert approval not in str(seen)


def test_a_stream_ends_in_time_so_that_its_caller_is_checked_again(desk, monkeypatch):
    monkeypatch.setattr("ciel_server._runs.changes.STREAM_SECONDS", 0)
    monkeypatch.setattr("ciel_server._api.events.KEEP_ALIVE_SECONDS", 0.01)
    assert desk.ana.chunks("/api/events") == [{}]

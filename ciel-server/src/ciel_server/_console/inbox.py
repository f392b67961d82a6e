"""The inbox: the calls that wait, one of them in full, and the forms that decide it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse, Response

from ciel_server._console import forms
from ciel_server._console.visit import Visit
from ciel_server._refusals import Refusal

Json = Mapping[str, Any]


async def show(visit: Visit) -> Response:
    """Show the list, and beside it the request that the address names."""
    view = "all" if visit.query("view") == "all" else ""
    listed = await visit.get("approvals", status=view, cursor=visit.query("cursor"))
    values = {"view": view, "cursor": visit.query("cursor"), "listed": listed}
    if "id" not in visit.request.path_params:
        return await visit.page("inbox.html", opened=None, **values)

    opened = await _opened(visit)
    others = [item for item in listed["items"] if item["can_decide"] and item["id"] != opened["id"]]
    return await visit.page(
        "inbox.html",
        opened=opened,
        fields=_fields(opened),
        call=_call_that_waited(opened),
        up_next=next((item for item in others if item["status"] == "pending"), None),
        **values,
    )


async def approve_edited(visit: Visit) -> Response:
    """Approve a call with the changes in its edit form."""
    texts = await _form(visit)
    opened = await _opened(visit)
    try:
        changes = forms.changes_of(_fields(opened), opened["arguments"], texts)
    except forms.FormError as error:
        return _invalid(error)
    decided = await visit.post("approvals", opened["id"], "approve", arguments=changes or None)
    return JSONResponse(decided)


async def complete(visit: Visit) -> Response:
    """Supply a deferred result, as text, as JSON or as an error."""
    texts = await _form(visit)
    try:
        result = forms.result_of(texts.get("result", ""), texts.get("form", "text"))
    except forms.FormError as error:
        return _invalid(error)
    approval_id = visit.request.path_params["id"]
    return JSONResponse(await visit.post("approvals", approval_id, "complete", **result))


async def _opened(visit: Visit) -> Any:
    return await visit.get("approvals", visit.request.path_params["id"])


def _fields(opened: Json) -> list[forms.Field]:
    return forms.fields_of(opened["schema"] or {}, opened["arguments"])


async def _form(visit: Visit) -> Mapping[str, str]:
    texts = await visit.pages.read_json(visit.request)
    if not isinstance(texts, dict) or not all(isinstance(text, str) for text in texts.values()):
        raise Refusal(400, "A form is a JSON object whose values are text.")
    return texts


def _invalid(error: forms.FormError) -> Response:
    details = {"code": "invalid", "message": str(error), "field": error.key}
    return JSONResponse({"error": details}, 422)


def _call_that_waited(opened: Json) -> Json | None:
    """Return the call in the conversation that made this request, to show what came of it."""
    for turn in reversed(opened["conversation"]):
        for call in _calls(turn["parts"]):
            if any(approval["id"] == opened["id"] for approval in call["waits_for"]):
                return call
    return None


def _calls(parts: Sequence[Json]) -> Iterator[Json]:
    return (part for part in parts if part["type"] == "call")

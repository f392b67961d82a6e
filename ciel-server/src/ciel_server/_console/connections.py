"""The connections page, and the pages that lead to a provider and back. The rules:

1. A link holds no secret. It works only for the tenant and user whose entry it names.
2. The browser is sent only to the provider and to this app's own pages. A link chooses among
   those pages with a word, never with an address.
3. The callback's query is secret, so a finished sign-in is redirected away from it.
"""

import re
from collections.abc import Mapping
from typing import Any

from starlette.responses import RedirectResponse, Response

from ciel_ledger import SignInError
from ciel_server._console.templating import address, render
from ciel_server._console.visit import AGAIN, Visit
from ciel_server._refusals import Refusal, refusal_for

_OWN_PAGE = re.compile(r"(chat\?session=|inbox/|connections)[\w%.~+-]*", re.ASCII)
_NOT_YOURS = (
    "This link is for another user, or its request no longer exists. Open it in a browser where "
    "you are signed in as the user who was asked."
)


async def show(visit: Visit) -> Response:
    """Show the services that the caller has signed in to, or can."""
    listed = await visit.get("connections")
    return await visit.page("connections.html", connections=listed["items"])


async def begin(visit: Visit) -> Response:
    """Send the browser to the provider, for a call that waits or by the connection's name."""
    request, name = visit.request, visit.request.path_params["name"]
    entry_id = visit.query("request") or None
    entry = await _own_sign_in(visit, entry_id) if entry_id else None
    if entry_id and not entry:
        return _show_step(visit, "failed", 404, problem=_NOT_YOURS, back=None)
    page = _page_to_return_to(visit.query("then"), entry)
    if entry and entry["status"] == "completed":
        return _go_back(visit, page)
    is_own = request.headers.get("sec-fetch-site", "none") in ("none", "same-origin")
    if not entry and (not is_own or AGAIN in request.query_params):
        # A provider may agree without asking, so another site could undo a user's disconnect.
        return _show_step(visit, "ask")
    try:
        url = await visit.pages.begin_sign_in(
            request, visit.caller, name, entry_id=entry_id, note=page
        )
    except SignInError as error:
        return _show_failure(visit, error)
    return RedirectResponse(url, 303, {"Referrer-Policy": "no-referrer"})


async def finish(visit: Visit) -> Response:
    """Take the provider's answer, which resumes the caller's runs that wait for it."""
    name = visit.request.path_params["name"]
    try:
        done = await visit.pages.sign_ins.finish(visit.caller, name, visit.request.query_params)
    except SignInError as error:
        return _show_failure(visit, error)
    return _go_back(visit, done.note)


async def show_done(visit: Visit) -> Response:
    """Tell a user who came from another front end that the tab can be closed."""
    listed, name = await visit.get("connections"), visit.request.path_params["name"]
    if not any(each["name"] == name and each["connected"] for each in listed["items"]):
        return RedirectResponse(visit.url("connections"), 303)
    return _show_step(visit, "done")


async def _own_sign_in(visit: Visit, entry_id: str) -> Mapping[str, Any] | None:
    """Return the entry if it is the caller's. An auditor can read others, but not use them."""
    try:
        entry: Mapping[str, Any] = await visit.get("approvals", entry_id)
    except Refusal as refusal:
        if refusal.status != 404:
            raise
        return None
    return entry if (entry["kind"], entry["user"]) == ("sign_in", visit.caller.user) else None


def _page_to_return_to(then: str, entry: Mapping[str, Any] | None) -> str:
    """Return a page's address under the mount path, or an empty text for the page that ends it."""
    if entry and then == "chat" and entry["session_id"]:
        return address("", "chat", session=entry["session_id"]).removeprefix("/")
    if entry and then in ("chat", "inbox"):
        return address("", "inbox", entry["id"]).removeprefix("/")
    return "connections" if then == "connections" else ""


def _own_page(visit: Visit, page: str | None) -> str | None:
    """A sign-in that the host's own code has begun may have any note."""
    return visit.url() + page if page and _OWN_PAGE.fullmatch(page) else None


def _go_back(visit: Visit, page: str | None) -> Response:
    done = visit.url("connect", visit.request.path_params["name"], "done")
    return RedirectResponse(_own_page(visit, page) or done, 303)


def _show_failure(visit: Visit, error: SignInError) -> Response:
    refusal = refusal_for(error)
    back = _own_page(visit, error.note)
    return _show_step(visit, "failed", refusal.status, problem=refusal.message, back=back)


def _show_step(visit: Visit, step: str, status: int = 200, **values: Any) -> Response:
    base, name = visit.pages.base(visit.request), visit.request.path_params["name"]
    return render("connect.html", base, status, step=step, name=name, me=visit.me, **values)

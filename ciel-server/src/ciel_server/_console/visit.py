"""One request for a page: who makes it, how it reaches the API, and what it gets if refused."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import urlencode

import attrs
from starlette.requests import Request
from starlette.responses import Response

import ciel
from ciel_server._console.templating import address, render
from ciel_server._pages import Pages
from ciel_server._refusals import Refusal, refusal_for

AGAIN = "ciel_again"  # It marks a request that only seems to come from this site.
_MOST_COUNTED = 50  # The number beside "Inbox" stops here.


@attrs.frozen
class Visit:
    """A request by an authenticated caller. `me` is what `/api/me` says about them."""

    request: Request
    pages: Pages
    caller: ciel.Caller
    me: Mapping[str, Any]

    def url(self, *segments: str, **query: Any) -> str:
        """Return the address of a page."""
        return address(self.pages.base(self.request), *segments, **query)

    def query(self, name: str) -> str:
        """Return a parameter of the page's address, or an empty text."""
        return self.request.query_params.get(name, "").strip()

    async def get(self, *segments: str, **query: Any) -> Any:
        """Read from the JSON API as this caller. Empty parameters are left out."""
        given = {name: str(value) for name, value in query.items() if value}
        return await self.pages.get(self.caller, address("/api", *segments), **given)

    async def post(self, *segments: str, **body: Any) -> Any:
        """Write to the JSON API as this caller."""
        return await self.pages.post(self.caller, address("/api", *segments), body)

    async def page(self, template: str, /, **values: Any) -> Response:
        """Render a template inside the frame that all pages share."""
        waiting = await self.get("approvals", can_decide="true", limit=_MOST_COUNTED)
        count = len(waiting["items"])
        to_decide = f"{count}{'+' if waiting['next'] else ''}" if count else ""
        base = self.pages.base(self.request)
        return render(template, base, me=self.me, to_decide=to_decide, **values)


def endpoint(
    pages: Pages, view: Callable[[Visit], Awaitable[Response]]
) -> Callable[[Request], Awaitable[Response]]:
    """Wrap a view, so that only an authenticated caller reaches it."""

    async def respond(request: Request) -> Response:
        base = pages.base(request)
        try:
            caller = await pages.caller(request)
            if caller is not None:
                return await view(Visit(request, pages, caller, await pages.me(caller)))
            if request.method == "POST":
                raise Refusal(401, "You are signed out. Reload the page to sign in.")
        except Exception as error:
            if request.method == "POST":  # A script sent it, and reads the refusal as JSON.
                raise
            return error_page(base, refusal_for(error))
        if _may_lack_its_cookie(request):
            return _ask_again(request, base)
        has_failed = request.query_params.get("sign_in") == "failed"
        return render(
            "sign_in.html", base, 401, has_sign_in=pages.has_sign_in, has_failed=has_failed
        )

    return respond


def _may_lack_its_cookie(request: Request) -> bool:
    """A browser keeps a host's SameSite=Strict cookie from a link or redirect of another site."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    return (
        path.startswith("/connect/")
        and request.headers.get("sec-fetch-site") in (None, "cross-site")
        and AGAIN not in request.query_params
    )


def _ask_again(request: Request, base: str) -> Response:
    """Have the browser repeat the request from a page of this site, once."""
    query = urlencode([*request.query_params.multi_items(), (AGAIN, "1")])
    page = render("sign_in.html", base, 401, has_sign_in=False, has_failed=False)
    page.headers["Refresh"] = f"0; url=?{query}"
    return page


def error_page(base: str, refusal: Refusal) -> Response:
    """Return the page that tells a person why a request failed."""
    page = render("error.html", base, refusal.status, refusal=refusal)
    if refusal.retry_after:
        page.headers["Retry-After"] = str(refusal.retry_after)
    return page

"""The web console: pages that are rendered here, from the same values that the JSON API returns.

A page has no rules of access of its own. It asks the API as its visitor, and shows the answer.
In the browser, a script fetches the page again when the server reports a change, and updates the
elements that are marked `data-live`. Forms are posted to the API as JSON.
"""

from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Route

from ciel_server._console import chat, connections, inbox, runs, tools, usage
from ciel_server._console.assets import serve_asset
from ciel_server._console.visit import Visit, endpoint, error_page
from ciel_server._pages import Pages

__all__ = ["error_page", "routes"]


def routes(pages: Pages) -> list[BaseRoute]:
    """Return the routes of every page and static file."""
    views = {
        "/": home,
        "/chat": chat.show,
        "/inbox": inbox.show,
        "/inbox/{id}": inbox.show,
        "/runs": runs.show_list,
        "/runs/{id}": runs.show_one,
        "/usage": usage.show,
        "/tools": tools.show,
        "/connections": connections.show,
        "/connect/{name}": connections.begin,
        "/connect/{name}/callback": connections.finish,
        "/connect/{name}/done": connections.show_done,
    }
    return [
        *(Route(path, endpoint(pages, view)) for path, view in views.items()),
        Route("/inbox/{id}/approve", endpoint(pages, inbox.approve_edited), methods=["POST"]),
        Route("/inbox/{id}/complete", endpoint(pages, inbox.complete), methods=["POST"]),
        Route("/static/{version}/{name}", serve_asset),
    ]


async def home(visit: Visit) -> Response:
    """Lead an approver to the inbox, and anyone else to the chat."""
    return RedirectResponse(visit.url("inbox" if visit.me["is_approver"] else "chat"), 303)

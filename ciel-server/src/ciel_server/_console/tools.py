"""The tools page: what this caller may use, and which toolsets are out of reach."""

from starlette.responses import Response

from ciel_server._console.visit import Visit

_MOST_SHOWN = 200


async def show(visit: Visit) -> Response:
    """Show the tools whose name, toolset or description holds the words that were searched for."""
    listed = await visit.get("tools")
    search = visit.query("search")
    words = search.casefold().split()
    found = []
    for tool in listed["tools"]:
        text = f"{tool['name']} {tool['toolset'] or ''} {tool['description']}".casefold()
        if all(word in text for word in words):
            found.append(tool)

    toolsets: dict[str, list[object]] = {}
    for tool in found[:_MOST_SHOWN]:
        toolsets.setdefault(tool["toolset"] or "", []).append(tool)
    return await visit.page(
        "tools.html",
        search=search,
        toolsets=sorted(toolsets.items()),
        found=len(found),
        most_shown=_MOST_SHOWN,
        faults=listed["faults"],
    )

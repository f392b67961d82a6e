"""The template engine, and the addresses that templates write."""

import functools
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from starlette.responses import HTMLResponse

from ciel_server._console import formats, forms
from ciel_server._console.assets import asset_version

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("ciel_server._console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters.update(
    dollars=formats.dollars,
    duration=formats.duration,
    exact=formats.exact,
    moment=formats.moment,
    number=formats.number,
    plural=formats.plural,
    short_number=formats.short_number,
    size=formats.size,
    type_name=forms.type_name,
)
_environment.tests["soon"] = formats.is_soon


def address(base: str, /, *segments: str, **query: Any) -> str:
    """Return a path under `base`. Each segment is escaped, and empty parameters are left out."""
    path = "/".join(quote(segment, safe="") for segment in segments)
    parameters = urlencode({name: value for name, value in query.items() if value})
    return f"{base}/{path}?{parameters}" if parameters else f"{base}/{path}"


def render(template: str, base: str, /, status_code: int = 200, **values: Any) -> HTMLResponse:
    """Render a page of the console that is mounted at `base`."""
    url = functools.partial(address, base)
    static = url("static", asset_version())
    html = _environment.get_template(template).render(base=base, url=url, static=static, **values)
    # Text from a model or a tool may hold half of a surrogate pair, which UTF-8 cannot.
    return HTMLResponse(html.encode(errors="replace"), status_code)

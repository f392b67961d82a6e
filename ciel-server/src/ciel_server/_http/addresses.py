"""The address at which browsers reach this app, to which a provider sends them back."""

from urllib.parse import quote, urlsplit

from starlette.requests import Request

from ciel_bridges.serving import is_loopback
from ciel_server._http.protection import base_of
from ciel_server._settings import Settings


def public_url(request: Request, settings: Settings) -> str | None:
    """Return the app's URL without a trailing slash, or None if only `Host` could tell it.

    A client writes that header, and a provider sends a user's code to this URL. So the header
    counts only if it names this machine, or is a name that the config spells out.
    """
    if settings.public_url:
        return settings.public_url
    host, base = request.headers.get("host", "").lower(), quote(base_of(request))
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return None
    if is_loopback(name):
        return f"{request.scope['scheme']}://{host}{base}"
    if host in settings.allowed_hosts:
        return f"https://{host}{base}"
    return None


def link_base(request: Request, settings: Settings) -> str:
    """Return what goes before a path in a link: the app's URL, or else its mount path."""
    return public_url(request, settings) or quote(base_of(request))

"""The static files. Their address holds a digest of them all, so browsers may keep them."""

import functools
import hashlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@functools.cache
def _files() -> dict[str, bytes]:
    paths = sorted((Path(__file__).parent / "static").iterdir())
    return {path.name: path.read_bytes() for path in paths if path.suffix in _MEDIA_TYPES}


@functools.cache
def asset_version() -> str:
    """Return a name that changes whenever a static file does."""
    return hashlib.sha256(b"".join(_files().values())).hexdigest()[:12]


async def serve_asset(request: Request) -> Response:
    """Send a static file. It needs no caller, because the sign-in page uses these too."""
    name = request.path_params["name"]
    if name not in _files():
        return PlainTextResponse("There is no such file.", 404)
    # During an upgrade, a page may come from a process of another version.
    is_current = request.path_params["version"] == asset_version()
    headers = {"Cache-Control": "public, max-age=31536000, immutable" if is_current else "no-store"}
    return Response(_files()[name], headers=headers, media_type=_MEDIA_TYPES[Path(name).suffix])

"""Images that models can look at, known by their first bytes."""

import re
from typing import BinaryIO

from ciel import Media, ToolError

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.{0,8}[^ -~\s]",
    "image/webp": rb"RIFF....WEBPVP8",
}


def read_image(file: BinaryIO, path: str, limit: int) -> Media | None:
    """The file as an image, or None if it is not one."""
    head = file.read(16)
    for mime_type, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            data = head + file.read(limit)
            if len(data) > limit:
                raise ToolError(f"{path!r} is an image of over {limit} bytes (max_image_bytes).")
            return Media(data, mime_type)
    return None

"""A PDF as one text with numbered pages, in pieces that fit a tool's result."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import attrs

from ciel._documents.converters import run_converter
from ciel._values.errors import ToolError
from ciel._values.markers import public

_SCRIPT = Path(__file__).with_name("pdf_script.py")
_ERRORS = {
    "password": "The PDF is protected by a password, so its text cannot be read.",
    "damaged": "The PDF is damaged or incomplete, so its text cannot be read.",
    "stopped": "The PDF could not be opened within the limits of time and memory.",
}
# An offset names a page and a place in it, so that earlier pages need not be read again.
_OFFSETS_PER_PAGE = 10_000_000
_NO_TEXT = "(This page has no text.)"


@public("ciel.documents")
@attrs.frozen
class PdfText:
    """A part of a PDF's text. `pages` counts all pages, and the rest starts at `next_offset`."""

    text: str
    pages: int
    next_offset: int | None
    note: str | None


async def read_pdf_text(
    source: bytes | BinaryIO,
    *,
    tenant_id: str | None,
    size: int,
    page: int = 1,
    offset: int = 0,
    mask: Callable[[str], str] = str,
) -> PdfText:
    """Return as many whole pages as fit `size` characters of JSON, or else a part of one.

    It starts at `offset`, which is an earlier `next_offset`, or else at `page`. Each page passes
    through `mask` before it is cut. An open file may have any size: only the converter reads it.
    The limits are those of `run_converter`, and an error is a `ToolError` worded for a model.

    A form's filled fields follow their page's text. A table becomes lines of text, so its empty
    cells are lost. Text in scans and pictures is not read, and a PDF that needs a password is
    refused.
    """
    wrong = ToolError("In a PDF, `offset` must be a `next_offset`. To go to a page, give `page`.")
    if offset < 0:
        raise wrong
    index, start = divmod(offset or (page - 1) * _OFFSETS_PER_PAGE, _OFFSETS_PER_PAGE)
    contents, count = await _read_pages(source, tenant_id, index + 1, start + size)
    text, note = "", None
    for content in contents:
        whole = f"[Page {index + 1} of {count}]\n{mask(content) or _NO_TEXT}\n\n"
        if start >= len(whole):
            raise wrong
        piece = _first_piece(whole[start:], size - _json_size(text))
        is_cut = start + len(piece) < len(whole)
        if is_cut and text:
            break
        text += piece
        if not content:
            note = "A page without text may be a scan or a picture. Text in pictures is not read."
        if is_cut:
            start += len(piece)
            break
        index, start = index + 1, 0
    next_offset = index * _OFFSETS_PER_PAGE + start if index < count else None
    return PdfText(text, count, next_offset, note)


async def _read_pages(
    source: bytes | BinaryIO, tenant_id: str | None, first_page: int, characters: int
) -> tuple[list[str], int]:
    """Return at least one page's text, up to `characters` in all, and the number of all pages."""
    if first_page < 1:
        raise ToolError(f"There is no page {first_page}: the first is 1.")
    data, descriptors = (source, []) if isinstance(source, bytes) else (b"", [source.fileno()])
    options = json.dumps([first_page, characters, descriptors]).encode()
    output, _ = await run_converter(
        _SCRIPT, options + b"\n" + data, tenant_id=tenant_id, pass_fds=descriptors
    )
    # If a page has stopped the converter, the lines before it are still good.
    count, *texts = [json.loads(line) for line in output.split(b"\n")[:-1]] or ["stopped"]
    if isinstance(count, str):
        raise ToolError(_ERRORS[count])
    if first_page > count:
        raise ToolError(f"There is no page {first_page}: the PDF has {count}.")
    if not texts:
        raise ToolError(
            f"Page {first_page} of {count} is damaged, or cannot be read within the limits of time "
            "and memory. Other pages may still be read."
        )
    return texts, count


def _first_piece(text: str, size: int) -> str:
    piece = text[: max(size, 0)]
    while piece and _json_size(piece) > size:
        piece = piece[: len(piece) * 9 // 10]
    if len(piece) == len(text):
        return piece
    return piece[: piece.rfind("\n", len(piece) // 2) + 1] or piece


def _json_size(text: str) -> int:
    return len(json.dumps(text, ensure_ascii=False)) - 2

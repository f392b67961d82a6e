"""The five tools. Their signatures and docstrings are what the model reads."""

import os
from typing import Annotated, Any

from pydantic import Field

import ciel
from ciel_file._documents import IMAGES, PDF, detect, read_image, read_pdf_part, type_of
from ciel_file._edit import edit
from ciel_file._format import old_content, saved_like
from ciel_file._patterns import MAX_PATTERN_LENGTH, compile_regex, why_no_match
from ciel_file._search import Scan
from ciel_file._settings import FileSettings
from ciel_file._text import TextFile
from ciel_file._turns import Turn
from ciel_file._workspace import locate
from ciel_file._write import check_size, locked, replace_file

toolset = ciel.Toolset(
    "file", description="Read, search and change files in the workspace.", settings=FileSettings
)

_GROUP = "workspace"  # `shell` is in this serial group too, as it works on the same files.

Positive = Annotated[int, Field(ge=1)]
Offset = Annotated[int, Field(ge=0)]
Pattern = Annotated[str, Field(max_length=MAX_PATTERN_LENGTH)]


@toolset.tool(read_only=True, serial=_GROUP)
def file_read(
    path: str,
    *,
    offset: int = 0,
    line: Positive = 1,
    max_lines: Positive | None = None,
    page: Positive = 1,
    encoding: str | None = None,
    settings: FileSettings,
    ctx: ciel.Context | None = None,
) -> dict[str, Any] | ciel.Media:
    """Read a text file or a PDF, a part at a time, or look at an image.

    Args:
        path: The file, relative to the workspace.
        offset: In bytes, not lines: the last part's `next_offset`, or -2000 for the file's end.
        line: The line to start at, when there is no offset.
        max_lines: Stop after this many lines.
        page: In a PDF, the page to start at, when there is no offset.
        encoding: Only if the text came out wrong; for example cp1250.
    """
    tenant_id = ctx.tenant_id if ctx else None
    with locate(settings, path) as place, place.open_file() as file:
        if (kind := type_of(file)) in IMAGES:
            return read_image(file, place.path, kind, settings.max_image_bytes)
        if kind == PDF:
            if line != 1 and not offset:
                raise ciel.ToolError("A PDF is read by pages. Give `page` instead of `line`.")
            size = os.fstat(file.fileno()).st_size
            part = read_pdf_part(file, tenant_id, page=page, offset=offset, size=settings.page_size)
            return {"path": place.path, "size": size} | part
        if page != 1 and not offset:
            raise ciel.ToolError("Only a PDF has pages. To go on, give `next_offset` as `offset`.")
        text = TextFile.of(file, place.path, encoding)
        start = (
            text.resolve(offset) if offset or line == 1 else text.offset_of_line(line, tenant_id)
        )
        content, next_offset = text.page(start, size=settings.page_size, max_lines=max_lines)
        part = {
            "path": place.path,
            "content": content,
            "size": text.size,
            "next_offset": next_offset,
        }
    if text.encoding.guessed:
        part["note"] = f"Not UTF-8; read as {text.encoding.name}. If wrong, give `encoding`."
    return part


@toolset.tool(read_only=True, serial=_GROUP)
def file_list(
    path: str = ".",
    *,
    glob: Pattern | None = None,
    recursive: bool = False,
    offset: Offset = 0,
    settings: FileSettings,
    ctx: ciel.Context | None = None,
) -> dict[str, Any]:
    """List the files and folders in a folder.

    Args:
        path: The folder, relative to the workspace.
        glob: Only what matches, such as `*.py` or `src/**/*.{js,ts}`.
        recursive: Look in subfolders too. A glob with a slash always does.
        offset: The `next_offset` of the last page, to go on.
    """
    scan = _new_scan(glob, settings, ctx)
    deep = recursive or "/" in (glob or "").rstrip("/")
    hint = "Subfolders were not searched: set recursive." if glob and not deep else None
    with locate(settings, path) as place:
        entries = scan.entries(place, deep)
        return scan.page("entries", entries, offset=offset, size=settings.page_size, if_empty=hint)


@toolset.tool(read_only=True, serial=_GROUP)
def file_search(
    pattern: Pattern,
    path: str = ".",
    *,
    glob: Pattern | None = None,
    literal: bool = False,
    ignore_case: bool = False,
    offset: Offset = 0,
    settings: FileSettings,
    ctx: ciel.Context | None = None,
) -> dict[str, Any]:
    """Find the lines that match a regular expression, in a file or in all files of a folder.

    Args:
        pattern: A regular expression, without look-around or back-references.
        path: The file or folder, relative to the workspace.
        glob: Only in files that match, such as `*.py` or `*.{js,ts}`; `!tests` leaves out.
        literal: Take the pattern as plain text.
        ignore_case: Match upper and lower case alike.
        offset: The `next_offset` of the last page, to go on.
    """
    scan = _new_scan(glob, settings, ctx)
    search = compile_regex(pattern, literal=literal, ignore_case=ignore_case)
    hint = why_no_match(pattern, literal=literal)
    with locate(settings, path) as place:
        matches = scan.matches(place, search)
        return scan.page("matches", matches, offset=offset, size=settings.page_size, if_empty=hint)


@toolset.tool(idempotent=True, serial=_GROUP, targets=["path"])
def file_write(
    path: str,
    content: str,
    *,
    encoding: str | None = None,
    keep_format: bool = True,
    settings: FileSettings,
) -> dict[str, Any]:
    """Create a text file, or replace all of one. Missing folders are made.

    Args:
        path: The file, relative to the workspace.
        content: The whole text.
        encoding: Only to choose one. A new file is saved as UTF-8.
        keep_format: Keep the encoding, byte-order mark and line ends of the file that is replaced.
    """
    if path.endswith("/"):
        raise ciel.ToolError(f"{path!r} names a folder. Give the path of a file in it.")
    text = content.encode(errors="replace").decode()
    data, note = saved_like(b"", text, encoding)  # what this refuses leaves no new folder
    check_size(len(data), settings)
    with locked(settings, path, make_folders=True) as place:
        if keep_format and (old := old_content(place, settings.max_write_bytes)):
            data, note = saved_like(old, text, encoding)
            check_size(len(data), settings)
        replace_file(place, data)
        result = {"path": place.path, "size": len(data)}
        return result | {"note": note} if note else result


@toolset.tool(serial=_GROUP, targets=["path"])
def file_edit(
    path: str,
    old_text: Annotated[str, Field(min_length=1)],
    new_text: str,
    *,
    replace_all: bool = False,
    encoding: str | None = None,
    settings: FileSettings,
) -> dict[str, Any]:
    """Replace a piece of text in a file, and leave the rest as it is.

    Args:
        path: The file, relative to the workspace.
        old_text: The text to replace, exactly as in the file. It must occur once.
        new_text: The text to put in its place.
        replace_all: Replace it wherever it occurs.
        encoding: Only if reading the file needed it.
    """
    with locked(settings, path) as place, place.open_file() as file:
        before = os.fstat(file.fileno())
        check_size(before.st_size, settings)
        data = file.read(before.st_size)
        saved_as = detect(file, place.path, encoding, sample_bytes=len(data))
        data, count = edit(data, saved_as, old_text, new_text, every=replace_all, settings=settings)
        check_size(len(data), settings)
        replace_file(place, data, expected=before)
        return {"path": place.path, "replacements": count}


def _new_scan(glob: str | None, settings: FileSettings, ctx: ciel.Context | None) -> Scan:
    tenant_id = ctx.tenant_id if ctx else None
    return Scan(Turn(tenant_id, settings.search_timeout), glob, tenant_id)

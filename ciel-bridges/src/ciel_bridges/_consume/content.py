"""Converting an MCP server's result to a Ciel result. A wrong block costs only itself."""

import base64
import json
from typing import Any

import ciel
from ciel.documents import media_type

_UNREADABLE = "[A part of the result could not be read.]"
# What a Ciel server says of a call holds here too. A call that runs there has no outcome yet.
# A deferred one is not waited for, because MCP has no key and a resume would start its work again.
_KINDS: dict[str, Any] = {
    **{kind: kind for kind in ("invalid_arguments", "denied", "busy", "timeout")},
    **dict.fromkeys(["outcome_unknown", "in_progress", "result_pending"], "outcome_unknown"),
}


def result_of(written: dict[str, Any]) -> ciel.ToolResult | None:
    """Convert a result as the server wrote it. Return None if nothing of it can be read."""
    content, structured = written.get("content", False), written.get("structuredContent")
    blocks = content if isinstance(content, list) else [] if content is None else [content]
    parts = [_part(block) for block in blocks]
    is_error = written.get("isError") not in (None, False, "false")
    if structured is not None and "content" not in written:
        parts = []
    if parts and all(part is None for part in parts) and structured is None and not is_error:
        return None

    texts = [_UNREADABLE if p is None else p for p in parts if not isinstance(p, ciel.Media)]
    media = [part for part in parts if isinstance(part, ciel.Media)]
    text = "\n".join(texts)
    is_same = structured is not None and (not text or _is_json_of(text, structured))
    is_extra = not (structured is None or is_same or _is_repeated(structured, texts, blocks))
    if is_extra:
        text = f"{text}\n{_without_media(structured, blocks)}"
    if is_error:
        return _failure(text, media or (None if text else structured), error_kind_of(written))

    output = structured if is_same else text
    if media:
        output = [output, *media] if output else media[0] if len(media) == 1 else media
    apart = {} if is_same or structured is None or media else {"structured_content": structured}
    return ciel.ToolResult(output=output, metadata=apart)


def error_kind_of(written: dict[str, Any]) -> str:
    """Return the kind of error that a server that is Ciel has given a result, or ""."""
    meta = written.get("_meta")
    return str(meta.get("ciel/error_kind", "")) if isinstance(meta, dict) else ""


def _failure(text: str, output: Any, kind: str) -> ciel.ToolResult:
    error = text.removeprefix("Error: ") or "The tool failed."
    if kind in ("approval_pending", "sign_in_pending"):
        raise ciel.ToolUnavailable(error, pending=True)
    return ciel.ToolResult(output=output, error=error, error_kind=_KINDS.get(kind))


def _is_repeated(structured: Any, texts: list[str], blocks: list[Any]) -> bool:
    """Tell whether the content says all that the structure does, so a model would read it twice."""
    if any(_is_json_of(text, structured) for text in texts):
        return True
    # SDKs put a value that is no object under one key, and send a block for each item of a list.
    match structured:
        case {"result": value} | {"content": value} if len(structured) == 1:
            if value == blocks or any(_says(text, value) for text in texts):
                return True
            is_itemized = isinstance(value, list) and len(value) == len(texts)
            return is_itemized and all(map(_says, texts, value))
    return bool(structured == {})


def _says(text: str, value: Any) -> bool:
    return text == value or _is_json_of(text, value)


def _is_json_of(text: str, value: Any) -> bool:
    try:
        return bool(json.loads(text) == value)
    except (ValueError, RecursionError):
        return False


def _without_media(structured: Any, blocks: list[Any]) -> str:
    """Return a structure as JSON, without the encoded media that the model gets anyway."""
    text = json.dumps(structured, ensure_ascii=False)
    for block in blocks:
        match block:
            case {"data": str(encoded)} | {"resource": {"blob": str(encoded)}} if encoded:
                text = text.replace(json.dumps(encoded), '"[attached]"')
    return text


def _part(block: Any) -> str | ciel.Media | None:
    match block:
        case {"text": str(text)} | {"resource": {"text": str(text)}}:
            return text
        case {"type": "image" | "audio", "data": str(encoded)}:
            return _media(encoded, block.get("mimeType"))
        case {"resource": {"blob": str(encoded)} as resource}:
            return _media(encoded, resource.get("mimeType"))
        case {"type": "resource_link", "uri": str(uri)}:
            return f"[{block.get('name') or uri}]({uri}) {block.get('description') or ''}".rstrip()
    return None


def _media(encoded: str, label: object) -> str | ciel.Media:
    mime_type = label if isinstance(label, str) and "/" in label else None
    if encoded.startswith("data:"):
        encoded = encoded.partition(",")[2]
    try:
        data = base64.b64decode(encoded + "==", altchars=b"-_")
    except ValueError:
        return f"[{mime_type or 'Media'} that could not be decoded]"
    mime_type = mime_type or media_type(data) or "application/octet-stream"
    if mime_type.startswith("text/") or mime_type == "application/json":
        try:
            return data.decode()  # As text it is masked, and every model can read it.
        except UnicodeDecodeError:
            pass
    return ciel.Media(data, mime_type)

"""What the model reads of a response."""

import json
from collections.abc import Callable
from typing import Any

import httpx2

import ciel
from ciel.documents import decode, media_type

_SHOWN_HEADERS = (
    *("location", "link", "retry-after", "etag"),
    *("x-total-count", "x-total", "x-next-page", "next-page", "content-range"),
)
_LONGEST_ERROR = 4000
_LARGE_BODY = 20_000
_MOST_FIELDS_LISTED = 60
_MAX_JSON_DEPTH = 64


def error_text(response: httpx2.Response, body: bytes, mask: Callable[[str], str]) -> str:
    """Return an error's status and body. Masking comes first, since a cut could split a secret."""
    text = decode(body, label=response.charset_encoding)
    text = mask(f"[{len(body)} bytes of binary data]" if text is None else text).strip()
    if len(text) > _LONGEST_ERROR:
        text = f"{text[:_LONGEST_ERROR]} [cut: {len(text) - _LONGEST_ERROR:,} more characters]"
    status = f"{response.status_code} {response.reason_phrase}".strip()
    if wait := response.headers.get("retry-after"):
        status += f" (Retry-After: {mask(wait)[:100]})"
    return f"{status}: {text}" if text else f"{status}."


def envelope(response: httpx2.Response, mask: Callable[[str], str]) -> dict[str, Any]:
    answer: dict[str, Any] = {"status": response.status_code}
    if names := [name for name in _SHOWN_HEADERS if name in response.headers]:
        answer["headers"] = {name: mask(response.headers[name])[:2000] for name in names}
    return answer


def present(
    response: httpx2.Response, body: bytes, selection: str, fields: list[str]
) -> dict[str, Any]:
    """Return the keys `body` and, before it, `note`. `selection` is the argument of `fields`."""
    if not body:
        return {"body": None}
    declared = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    text = decode(body, label=response.charset_encoding, may_declare=declared.endswith("xml"))
    if text is None:
        return {
            "body": ciel.Media(body, media_type(body) or declared or "application/octet-stream")
        }
    try:
        if "json" not in declared and not text.lstrip().startswith(("{", "[")):
            return {"body": text}
        # A hook in Python lets other threads run, which the parser in C alone does not.
        value = json.loads(text, strict=False, parse_constant=str, object_hook=lambda found: found)
    except (ValueError, RecursionError):
        return {"body": text}
    if not _is_shallow(value, _MAX_JSON_DEPTH):
        return {"body": text}
    if fields:
        return _narrowed(value, fields)
    if len(text) > _LARGE_BODY and (names := _field_names(value)):
        return {
            "note": f"This is long. {selection} can narrow such an answer to: {names}.",
            "body": value,
        }
    return {"body": value}


def _narrowed(value: Any, fields: list[str]) -> dict[str, Any]:
    # Lists are passed through, and models write that as `items[].id` or `items.*.id`.
    paths = {field: _steps(field) for field in fields}
    missing = [field for field, steps in paths.items() if not _has(value, steps)]
    answer = {"body": _pick(value, list(paths.values()))}
    if not missing or not (names := _field_names(value)):
        return answer
    note = f"The answer has no {', '.join(missing)[:500]}. Its fields are: {names}."
    # To learn what a write has answered, the model must not have to repeat it.
    return {"note": note} | ({"body": value} if len(missing) == len(paths) else answer)


def _steps(field: str) -> list[str]:
    steps = field.replace("[]", "").replace("[*]", "").split(".")
    return [step for step in steps if step not in ("", "*", "$")]


def _rest(steps: list[str], key: str) -> list[str] | None:
    """Return what is left of a path after a key, which may itself have dots, as `@odata.count`."""
    own = key.split(".")
    return steps[len(own) :] if steps[: len(own)] == own else None


def _pick(value: Any, paths: list[list[str]]) -> Any:
    if not all(paths) or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_pick(item, paths) for item in value]
    picked, starts = {}, {steps[0] for steps in paths}
    for key, item in value.items():
        if key.partition(".")[0] in starts:
            rests = [rest for steps in paths if (rest := _rest(steps, key)) is not None]
            if rests:
                picked[key] = _pick(item, rests)
    return picked


def _has(value: Any, steps: list[str]) -> bool:
    if not steps or value in (None, []):
        return True
    if isinstance(value, list):
        return any(_has(item, steps) for item in value)
    items = value.items() if isinstance(value, dict) else ()
    return any((rest := _rest(steps, key)) is not None and _has(item, rest) for key, item in items)


def _field_names(value: Any) -> str:
    top = _first_object(value)
    names = [*top, *(f"{key}.{inner}" for key in top for inner in _first_object(top[key]))]
    listed = ", ".join(name[:100] for name in names[:_MOST_FIELDS_LISTED])
    return f"{listed} and more" if len(names) > _MOST_FIELDS_LISTED else listed


def _first_object(value: Any) -> dict[str, Any]:
    first = value[0] if isinstance(value, list) and value else value
    return first if isinstance(first, dict) else {}


def _is_shallow(value: object, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        inner = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        if not (level := [item for items in inner for item in items]):
            return True
    return False

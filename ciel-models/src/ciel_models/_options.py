"""Generation options: a few common names, and the vendor's own passed through."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ciel.providers import BadRequestError
from ciel.runtime import ChatRequest, ToolSpec
from ciel_models._messages import Json, has_called_tools


def vendor_options(
    request: ChatRequest, *, choice: Callable[[str, str | None], Json], **names: str | None
) -> Json:
    """The request's options under a vendor's names. One that is named `None` is left out.

    `choice(mode, tool)` words a `tool_choice`: `auto`, `none` or `required`, the last perhaps
    of one tool.
    """
    given = {**request.options, **request.options.get("extra_body", {})}
    given.pop("extra_body", None)
    given.pop("defer_tools", None)  # the repair step has read it
    given.pop("stream", None)  # the method that was called decides this
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if not request.tools and not given.get("tools"):
        # Vendors refuse these two where there is nothing to call.
        given.pop("tool_choice", None)
        given.pop("parallel_tool_calls", None)
    if isinstance(given.get("tool_choice"), str):
        given = {**choice(*_choice(given.pop("tool_choice"), request)), **given}
    renamed = ((names.get(name, name), value) for name, value in given.items())
    return {name: value for name, value in renamed if name and value is not None}


def option(request: ChatRequest, *path: str) -> Any:
    """Return the option at a path of keys, such as `("text", "format")`, or None."""
    value: Any = {**request.options, **request.options.get("extra_body", {})}
    for name in path:
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def _choice(written: str, request: ChatRequest) -> tuple[str, str | None]:
    if written in ("auto", "none"):
        return written, None
    # A model that must call a tool on every turn could never answer.
    if has_called_tools(request.messages):
        return "auto", None
    if written in ("required", "any"):
        return "required", None
    name = ToolSpec(written).wire_name
    if all(tool.name != name for tool in request.tools):
        raise BadRequestError(
            f"tool_choice is auto, none, required or the name of an offered tool, not {written!r}."
        )
    return "required", name

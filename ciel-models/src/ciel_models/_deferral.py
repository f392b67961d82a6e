"""Tool search on vendors that can load a tool in the middle of a conversation.

The request's list of tools then never changes, so prompt caches hit and bound thinking stays valid.
"""

from __future__ import annotations

import itertools
import json
import weakref
from collections.abc import Mapping

import attrs

from ciel.runtime import ChatMessage, ChatRequest, ToolSearch, ToolSpec

# Anthropic is sent every deferred tool with every request.
MAX_TOOLS = 2_000
MAX_CHARACTERS = 2_000_000

_sizes: dict[int, int] = {}  # By the id of a spec, since a spec cannot be hashed.


@attrs.frozen
class Deferral:
    """`loaded` tools are shown from the start, and `deferred` ones once a search finds them."""

    loaded: tuple[ToolSpec, ...]
    deferred: Mapping[str, ToolSpec]
    _search: ToolSearch

    def found_in(self, message: ChatMessage) -> list[str]:
        """Return the names that a message lists, if it is the result of a search."""
        return [] if message.is_error else list(dict.fromkeys(self._search.found_in(message)))


def fits(search: ToolSearch) -> bool:
    """Tell whether the caller's tools are few and small enough to send with every request."""
    if len(search.tools) > MAX_TOOLS:
        return False
    totals = itertools.accumulate(map(_size_of, search.tools))
    return all(total <= MAX_CHARACTERS for total in totals)


def _size_of(spec: ToolSpec) -> int:
    if (size := _sizes.get(id(spec))) is None:
        schema = json.dumps(spec.parameters, separators=(",", ":"), default=str)
        size = _sizes[id(spec)] = len(spec.name) + len(spec.description or "") + len(schema)
        weakref.finalize(spec, _sizes.pop, id(spec), None)
    return size


def first_loaded(request: ChatRequest, search: ToolSearch) -> tuple[str, ...]:
    """Choose the tools that a conversation shows from its start: those that no search found."""
    found = {name for message in request.messages for name in search.found_in(message)}
    unfound = {spec.name for spec in search.tools} - found
    return tuple([spec.name for spec in request.tools if spec.name in unfound])


def deferral(request: ChatRequest, search: ToolSearch, loaded: tuple[str, ...]) -> Deferral:
    """Split the caller's tools. A name in `loaded` that the caller no longer has is skipped."""
    deferred = {spec.name: spec for spec in search.tools}
    choice = request.options.get("tool_choice")
    forced = [ToolSpec(choice).wire_name] if isinstance(choice, str) and choice.strip() else []
    # The tool that searches and the one for a typed answer are not among the caller's.
    shown = [spec for spec in request.tools if spec.name not in deferred]
    shown += [deferred.pop(name) for name in (*loaded, *forced) if name in deferred]
    return Deferral(tuple(shown), deferred, search)

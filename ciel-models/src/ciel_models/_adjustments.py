"""What a conversation's requests have had to leave out, and how that is remembered.

A reply records what was new in its request under `extra["adjustments"]`, so the knowledge is
stored with the run, and goes wherever the history goes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import attrs

from ciel.runtime import ChatMessage
from ciel_models._messages import Json

KEY = "adjustments"


@attrs.frozen(kw_only=True)
class Adjustments:
    """How a request differs from the plain one.

    Attributes:
        thinking_before: The messages before this position are sent without thinking blocks.
        parts_before: Those before this one are sent without any of the vendor's own parts.
        media: For the key of each refused item or kind, the server's reason.
        without: The features that the server has refused, such as `cache_control`.
        max_tokens: The most that the server allows, if that is less than was asked.
        loaded: The tools that are not deferred. They are chosen once for a conversation.
        prefix: A digest of the instructions and tools, once the server has shown that it binds
            thinking to them.
    """

    thinking_before: int = 0
    parts_before: int = 0
    media: Mapping[str, str] = attrs.field(factory=dict)
    without: frozenset[str] = frozenset()
    max_tokens: int | None = None
    loaded: tuple[str, ...] | None = None
    prefix: str | None = None


NONE = Adjustments()


def remembered(messages: Sequence[ChatMessage], api: str, model: str) -> Adjustments:
    """Add up what the replies in a conversation have recorded for an API and a model."""
    known = NONE
    for position, message in enumerate(messages):
        if KEY in message.extra:
            # A record that a host has mangled is skipped, and its cause is found again.
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                record = message.extra[KEY]
                if record["api"] == api:
                    known = _with_record(known, record, position, record["model"] == model)
    return known


def _with_record(known: Adjustments, record: Json, position: int, same_model: bool) -> Adjustments:
    # Later thinking is bound to the conversation without the earlier, whichever model reads it.
    known = attrs.evolve(
        known,
        thinking_before=position if record.get("thinking") else known.thinking_before,
        parts_before=position if record.get("parts") else known.parts_before,
        loaded=tuple(map(str, record["loaded"])) if "loaded" in record else known.loaded,
    )
    if not same_model:
        return known
    return attrs.evolve(
        known,
        media={**known.media, **record.get("media", {})},
        without=known.without.union(map(str, record.get("without", ()))),
        max_tokens=int(record.get("max_tokens", 0)) or known.max_tokens,
        prefix=record.get("prefix", known.prefix),
    )


def record(used: Adjustments, known: Adjustments, api: str, model: str) -> Json:
    """Return the part of a reply's `extra` that says what `used` adds to `known`."""
    changes = {
        "thinking": used.thinking_before > known.thinking_before,
        "parts": used.parts_before > known.parts_before,
        "media": {key: reason for key, reason in used.media.items() if key not in known.media},
        "without": sorted(used.without - known.without),
        "max_tokens": used.max_tokens != known.max_tokens and used.max_tokens,
        "prefix": used.prefix != known.prefix and used.prefix,
    }
    new: Json = {name: value for name, value in changes.items() if value}
    if used.loaded is not None and used.loaded != known.loaded:
        new["loaded"] = list(used.loaded)
    return {KEY: {"api": api, "model": model, **new}} if new else {}

"""Reading a server's refusal, and proposing adjustments that would remove its cause.

A pattern may match too much. A remedy is tried only if it changes the request, it is withdrawn if
the same refusal comes again, and it is remembered only once a reply has come.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from ciel import Media
from ciel.providers import ContextTooLongError, ProviderError
from ciel.runtime import ChatMessage, repair_messages
from ciel_models._adjustments import Adjustments
from ciel_models._media import before, digest, kind_of
from ciel_models._messages import Json, in_base64
from ciel_models._repair import Repaired

SMALL_MAX_TOKENS = 8_192
_LONGEST_REASON = 300


def _finder(*patterns: str) -> Any:
    return re.compile("|".join(patterns), re.IGNORECASE).search


_UNKNOWN = (
    r"extra (inputs|fields)|extra_forbidden|extraneous|unknown|unrecognized|unexpected"
    r"|unsupported|not support|n't support|not (allowed|permitted|enabled)|does not match any"
    r"|is unavailable|must be verified"
)
says_unknown = _finder(_UNKNOWN)

_FEATURES = {
    "cache_control": _finder("cache_control", "prompt caching"),
    "deferral": _finder(
        "defer_loading", "tool.reference", "additional_tools", "available_tools_limit"
    ),
    "include": _finder("['\"`]include", "encrypted.content is not supported"),
    "stream_options": _finder("stream_options", "include_usage"),
    "max_tokens": _finder("use 'max_completion_tokens'"),
    "stream": _finder(r"\bstream(ing)?\b"),
    "prefill": _finder(
        "prefill", "must end with a user", "expected last role", "final assistant content"
    ),
    "system": _finder("not support 'system'", "system (role|instruction)s? (is |are )?not"),
    "repeated_roles": _finder("roles must alternate", "successive user"),
    "thinking": _finder("expected .?thinking.? or .?redacted_thinking"),
    "thinking_budget": _finder("greater than .?thinking.budget_tokens"),
    "summary": _finder(
        r"reasoning.summar",
        r"include_?thoughts",
        r"thinking\S*\.display",
        r"thinking(_?config)? is not supported",
        r"unsupported parameter: .reasoning",
    ),
}
_names_output = _finder(
    r"response.?(format|mime|(json.?)?schema)",
    r"(text|output(_config)?).format|output_config",
    r"json.(schema|mode)|structured.output|grammar",
)
_blames_schema = _finder(r"invalid.{0,20}schema|too (complex|large|many)|properties|format\.schema")
_names_thinking = _finder(
    r"signature.{0,20}thinking", r"thinking.{0,80}(block|signature)", "different conversation"
)
_names_reasoning = _finder(r"\breasoning(_content|_details)?\b", "thinking")
_names_parts = _finder(
    *("signature", "encrypted.(content|index)", "reasoning", "thinking", "compaction", "citation"),
    *("server_tool_use", "_tool_result", "srvtoolu_", "item with id"),
)
_names_max_tokens = _finder("max_tokens", "input is too long for requested model")
_LIMIT = r"max_?(?:output_?|completion_|new_)?tokens"
_token_cap = _finder(
    rf"{_LIMIT}\W+\d+ > (\d+)",
    rf"{_LIMIT}.{{0,80}}?(?:at most|<=|less than or equal to|\[1,)\W*(\d+)",
    rf"{_LIMIT}.{{0,80}}?\(inclusive\) to (\d+) \((?:in|ex)clusive\)",
)
_context_size = _finder(r"maximum context length is (\d+)", r"max_model_len\D{0,20}(\d+)")
_asked_tokens = _finder(
    r"(\d+) (?:in the (?:completion|output)|output tokens)",
    rf"{_LIMIT}(?:=|\W+is too large: )(\d+)",
)

_KINDS = {
    "image": _finder("image", "vision", "multi-?modal"),
    "application": _finder("pdf", "document", r"\bfiles?\b", "file_data", "input_file"),
    "audio": _finder("audio"),
    "video": _finder("video"),
}
_names_media = _finder(r"\bmedia", "mime", "base64", "inline_?data", "invalid argument")
_says_too_large = _finder(
    r"(payload|request)( size| body| entity)? (exceed|(is )?too large)",
    r"(too many|number of|at most \d+|up to \d+) images?",
    "too much media",
)
_takes_none = _finder(
    r"(not|n't|that) support (image|vision|multi-?modal|audio|video|pdf|file|document)s?"
    r"\b(?!/| (format|type|size|of|with|larger|over))",
    r"(?<!this )(?<!the )\b(image|image_url|audio|video|pdf|file)s?( inputs?| content)?"
    r" (is|are) (not|only) supported",
    *("not a multi-?modal model", "unknown variant .(image_url|file|input_audio)"),
    *("content must be a string", "required for image input", "input modality is not enabled"),
)
_PATH = re.compile(r"\b(?:messages|input|contents)(?:[.\[]\d+\]?)(?:\.\w+|\[\d+\])+")


@attrs.frozen
class Refusal:
    """A request, its body, and the error that it met. `said` is all that the server said."""

    sent: Repaired
    body: Json
    error: ProviderError
    said: str


def remedies(
    refusal: Refusal, conversation: Sequence[ChatMessage], *, one_by_one: bool
) -> Iterator[Adjustments]:
    """Yield adjustments for a conversation, the one that loses least first.

    With `one_by_one`, media that the server points at are left out alone.
    """
    used, said, status = refusal.sent.adjustments, refusal.said, refusal.error.status
    messages, end = len(conversation), len(repair_messages(conversation))
    is_too_long = isinstance(refusal.error, ContextTooLongError)
    has_output = refusal.sent.request.output is not None and not is_too_long

    def without_media(keys: Iterable[str]) -> Adjustments:
        reason = str(refusal.error)[:_LONGEST_REASON]
        return attrs.evolve(used, media={**used.media, **dict.fromkeys(keys, reason)})

    if status in (400, 422):
        if _names_thinking(said):
            # A digest that is empty matches no prefix, so the next repair fills it in.
            prefix = "" if "different conversation" in said else used.prefix
            yield attrs.evolve(used, thinking_before=messages, prefix=prefix)
        for feature, is_named in _FEATURES.items():
            if is_named(said):
                yield attrs.evolve(used, without=used.without | {feature})
        # A limit that was asked for gives way only to one that the model can never pass.
        if cap := token_cap(said):
            yield attrs.evolve(used, max_tokens=cap)
        elif _names_max_tokens(said) and "max_tokens" not in refusal.sent.request.options:
            yield attrs.evolve(used, max_tokens=SMALL_MAX_TOKENS)
    if status in (400, 404, 422, 500) and has_output and _names_output(said):
        feature = "output_schema" if _blames_schema(said) else "output"
        yield attrs.evolve(used, without=used.without | {feature})
    if status == 403 and "WithResponseStream" in said:  # Bedrock has a permission for streams.
        yield attrs.evolve(used, without=used.without | {"stream"})
    yield from map(without_media, _suspected_media(refusal, end, one_by_one))
    if status in (400, 404, 422) and _names_parts(said):
        if says_unknown(said) and _names_reasoning(said):
            yield attrs.evolve(used, without=used.without | {"reasoning"})
        yield attrs.evolve(used, parts_before=messages)
    is_explained = is_too_long or any(option in said for option in refusal.sent.request.options)
    if status in (400, 415, 422) and not is_explained:
        if has_output:
            yield attrs.evolve(used, without=used.without | {"output_schema"})
        # Servers word their refusals of media in many ways, and a stored run must get past all.
        earlier, new = _earlier_and_new_media(refusal)
        for guess in (new, earlier + new):
            yield without_media(before(end, media) for media in guess)


def token_cap(said: str) -> int | None:
    """Return the limit on output tokens that a refusal states, if it states one."""
    if match := _token_cap(said):
        return _number(match) - int(match[0].endswith("(exclusive)"))
    context, asked = _context_size(said), _asked_tokens(said)
    if context and asked and _number(asked) >= _number(context):
        return _number(context) // 4  # The prompt and the reply share this model's whole context.
    return None


def _number(match: re.Match[str]) -> int:
    return int(match[match.lastindex or 0][:12])


def _earlier_and_new_media(refusal: Refusal) -> tuple[list[Media], list[Media]]:
    """The server has already answered a request with all the earlier ones."""
    earlier: list[Media] = []
    new: list[Media] = []
    for message in refusal.sent.request.messages:
        if message.role == "assistant":
            earlier, new = earlier + new, []
        new += message.media
    return earlier, new


def _suspected_media(refusal: Refusal, end: int, one_by_one: bool) -> Iterator[Iterable[str]]:
    """Yield the keys of ever wider guesses at the refused media.

    An item that may not be to blame is left out only before `end`, so it can be attached again.
    """
    said, status = refusal.said, refusal.error.status
    earlier, new = _earlier_and_new_media(refusal)
    every = earlier + new
    named = {kind_of(media) for media in every if _KINDS[kind_of(media)](said)}
    if status == 413 or (status == 400 and _says_too_large(said)):
        for guess in ([media for media in earlier if media not in new], new, every):
            yield [before(end, media) for media in guess]
    elif status in (400, 404, 415, 422, 500) and _takes_none(said):
        yield named or map(kind_of, every)
    elif status in (400, 415, 422) and (named or _names_media(said)):
        if one_by_one:
            yield map(digest, _pointed_at(refusal, every))
        for guess in ([media for media in new if kind_of(media) in named], new, every):
            yield [digest(media) if len(guess) == 1 else before(end, media) for media in guess]


def _pointed_at(refusal: Refusal, media: Sequence[Media]) -> list[Media]:
    """Return the media at the paths that a refusal names, such as `messages.2.content.0`."""
    texts = [
        text for path in _PATH.findall(refusal.said) for text in _texts(_at(refusal.body, path))
    ]
    if not texts:
        return []
    encoded = [(item, in_base64(item)) for item in media]
    return [item for item, data in encoded if any(text.endswith(data) for text in texts)]


def _at(node: Any, path: str) -> Any:
    """Follow a path to its last index. A step that is no key names a type, and is skipped."""
    reached = None
    for step in re.findall(r"\w+", path):
        if isinstance(node, list) and step.isdecimal() and int(step[:9]) < len(node):
            reached = node = node[int(step[:9])]
        elif isinstance(node, dict) and step in node:
            node = node[step]
    return reached


def _texts(node: Any) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list):
        for inner in node.values() if isinstance(node, dict) else node:
            yield from _texts(inner)

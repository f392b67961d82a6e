"""Checking a user's new message, from any of the protocols."""

import base64
import re
from collections.abc import Sequence

import ciel
from ciel_server._refusals import Refusal
from ciel_server._runs.runner import Message
from ciel_server._settings import Limits

MEDIA_TYPE = re.compile(r"[a-z0-9][\w.+-]{0,62}/[a-z0-9][\w.+-]{0,126}", re.ASCII)
NO_URLS = "Send an attachment's data itself. The server fetches no URL."
_LONGEST_ID = 200


def read_message(
    limits: Limits, text: str, attachments: Sequence[tuple[str, str]], id: str | None = None
) -> Message:
    """Each attachment is a media type, and data in base64."""
    if len(text) > limits.message_characters:
        raise Refusal(413, f"A message may have {limits.message_characters:,} characters at most.")
    if len(attachments) > limits.attachments:
        raise Refusal(413, f"A message may have {limits.attachments:,} attachments at most.")
    if not text.strip() and not attachments:
        raise Refusal(422, "The message is empty.")
    if id is not None and len(id) > _LONGEST_ID:
        raise Refusal(422, f"A message's id may have {_LONGEST_ID} characters at most.")
    media = tuple(_read_attachment(*attachment) for attachment in attachments)
    if sum(len(each.data) for each in media) > limits.attachment_bytes:
        most = limits.attachment_bytes
        raise Refusal(413, f"A message's attachments may have {most:,} bytes at most, in all.")
    return Message(text, media, id)


def is_stored_attachment(url: str) -> bool:
    """Tell whether a client only sends back what it got with its history."""
    return url.startswith("/") and "/api/runs/" in url


def _read_attachment(written_type: str, data: str) -> ciel.Media:
    media_type = written_type.partition(";")[0].strip().lower() or "application/octet-stream"
    if not MEDIA_TYPE.fullmatch(media_type):
        raise Refusal(422, 'An attachment needs a media type, such as "image/png".')
    try:
        return ciel.Media(base64.b64decode(data, validate=True), media_type)
    except ValueError:
        raise Refusal(422, "An attachment's data must be in base64.") from None

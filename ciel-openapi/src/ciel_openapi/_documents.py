"""The descriptions that this process has parsed. Equal bytes are parsed once, whoever asks."""

import collections
import hashlib
import json
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ciel
from ciel_openapi._reading.document import Document
from ciel_openapi._reading.limits import DocumentError, Limits, cpu_limit
from ciel_openapi._reading.parse import parse

_MOST_REFUSALS = 256


class _Slot:
    """Those who want one description wait for each other, but not for anyone else."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


_lock = threading.Lock()
_slots = weakref.WeakValueDictionary[object, _Slot]()
_documents = weakref.WeakValueDictionary[object, Document]()
# A description lives as long as its tools. These outlive them, for hosts that rebuild a toolbox.
_recent_of_operator = collections.deque[Document](maxlen=4)
_refusals: dict[bytes, tuple[type[ciel.ToolError], str]] = {}


def slot_for(key: object) -> _Slot:
    with _lock:
        return _slots.setdefault(key, _Slot())


@contextmanager
def remembering_refusal(inputs: object) -> Iterator[None]:
    """Raise at once if the work on these inputs was refused before.

    A toolset with a fault is asked again and again, by each tenant, and the same input would
    take seconds to fail in the same way.
    """
    key = hashlib.sha256(ascii(inputs).encode()).digest()  # A tenant's choices can be long.
    if refusal := _refusals.get(key):
        kind, text = refusal
        raise kind(text)
    try:
        yield
    except ciel.ToolError as error:
        with _lock:
            _refusals[key] = type(error), str(error)
            if len(_refusals) > _MOST_REFUSALS:
                del _refusals[next(iter(_refusals))]
        raise


def document_of(data: bytes, limits: Limits) -> Document:
    """This blocks, so call it in a thread."""
    digest = hashlib.sha256(data).digest()
    key = digest, limits
    slot = slot_for(key)
    with slot.lock:
        if (document := _documents.get(key)) is None:
            with remembering_refusal(key), cpu_limit(limits.cpu_seconds):
                document = _documents[key] = Document(parse(data, limits), digest)
            if limits.is_trusted:
                _recent_of_operator.append(document)
        return document


def as_bytes(spec: Mapping[Any, Any]) -> bytes:
    """Return a mapping as JSON. From `yaml.safe_load`, it may have dates and numeric keys."""

    def plain(value: object) -> object:
        return dict(value) if isinstance(value, Mapping) else str(value)

    try:
        return json.dumps(spec, default=plain, skipkeys=True).encode()
    except (ValueError, RecursionError):
        raise DocumentError("it contains itself. Give it with its $refs unresolved.") from None

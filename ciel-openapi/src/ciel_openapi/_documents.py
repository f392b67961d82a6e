"""The descriptions that this process has parsed. Equal bytes are parsed once, whoever asks."""

import collections
import hashlib
import json
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from ciel_openapi._reading.document import Document
from ciel_openapi._reading.limits import DocumentError, Limits, cpu_limit
from ciel_openapi._reading.parse import parse


class _Slot:
    """Those who want one description wait for each other, but not for anyone else."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


_lock = threading.Lock()
_slots = weakref.WeakValueDictionary[object, _Slot]()
_documents = weakref.WeakValueDictionary[object, Document]()
# A description lives as long as its tools. These outlive them, for hosts that rebuild a toolbox.
_recent_of_operator = collections.deque[Document](maxlen=4)


def slot_for(key: object) -> _Slot:
    with _lock:
        return _slots.setdefault(key, _Slot())


def document_of(data: bytes, limits: Limits) -> Document:
    """This blocks, so call it in a thread."""
    key = hashlib.sha256(data).digest(), limits
    slot = slot_for(key)
    with slot.lock:
        if (document := _documents.get(key)) is None:
            with cpu_limit(limits.cpu_seconds):
                document = _documents[key] = Document(parse(data, limits))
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

"""Ranking tools by 0.7 of the cosine and 0.3 of BM25, each scaled to lie between 0 and 1.

One background thread loads the model and embeds catalogues, which take turns text by text. A
search waits a while for a new catalogue, and is answered by keywords alone until that is ready.
"""

from __future__ import annotations

import atexit
import logging
import os
import re
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ciel.runtime import KeywordIndex, ToolSpec
from ciel_models._semantic._embedder import Embedder, Vector
from ciel_models._semantic._settings import Model

_COSINE_WEIGHT = 0.7
_MAX_CHARACTERS = 1000  # This is about as much as the model reads.
_MAX_CATALOGS = 1000
_RETRY_SECONDS = 60
_NAME_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")

_log = logging.getLogger("ciel")
_rankers: dict[tuple[Model, int, int], Ranker] = {}


def shared_ranker(model: Model, cached_tools: int) -> Ranker:
    """Toolboxes share a model and its vectors. A forked child, which has no thread, starts anew."""
    key = model, cached_tools, os.getpid()
    return _rankers.get(key) or _rankers.setdefault(key, Ranker(model, cached_tools))


class _Catalog:
    """The tools that some callers see. It keeps the specs alive, since their ids are its key.

    Attributes:
        matrix: One vector for each tool, once all are embedded.
        settled: It is set when waiting for the matrix can no longer help.
    """

    def __init__(self, specs: Sequence[ToolSpec]) -> None:
        self.specs = tuple(specs)
        self.vectors: list[Vector] = []
        self.matrix: Vector | None = None
        self.settled = threading.Event()
        self.is_queued = False
        self.first_seen = time.monotonic()
        self._keywords: KeywordIndex | None = None
        self._indexing = threading.Lock()

    def keywords(self) -> KeywordIndex:
        with self._indexing:
            self._keywords = self._keywords or KeywordIndex(self.specs)
            return self._keywords


class Ranker:
    """One model with its caches. Any thread may search."""

    def __init__(self, model: Model, cached_tools: int) -> None:
        self._model = model
        self._cached_tools = cached_tools
        self._embedder: Embedder | None = None
        self._vectors: OrderedDict[str, Vector] = OrderedDict()  # Only the thread uses it.
        self._lock = threading.Lock()  # It guards all that follows, and is never held for long.
        self._catalogs: OrderedDict[tuple[int, ...], _Catalog] = OrderedDict()
        self._tool_count = 0
        self._queue: deque[_Catalog] = deque()
        self._thread: threading.Thread | None = None
        self._retry_at = 0.0
        atexit.register(self._stop, os.getpid())

    def rank(self, query: str, specs: Sequence[ToolSpec], limit: int, *, wait: float) -> list[str]:
        if not specs or not query.strip():
            return []
        catalog = self._catalog_of(specs)
        keywords = catalog.keywords()
        # The wait counts from the first search, so a long download delays only the earliest ones.
        catalog.settled.wait(max(0, catalog.first_seen + wait - time.monotonic()))
        if catalog.matrix is None or self._embedder is None:
            _log.info("The vectors of %d tools are not ready, so keywords rank them.", len(specs))
            return keywords.rank(query, limit)
        # Unlike `@`, this starts no threads, and equal vectors get equal scores.
        cosines = np.einsum("ij,j->i", catalog.matrix, self._embedder.embed(_ends_of(query)))
        bm25 = np.array(keywords.scores(query))
        scores = _COSINE_WEIGHT * _scaled(cosines) + (1 - _COSINE_WEIGHT) * _scaled(bm25)
        return [specs[row].name for row in np.argsort(-scores, kind="stable")[:limit]]

    def _catalog_of(self, specs: Sequence[ToolSpec]) -> _Catalog:
        key = tuple(map(id, specs))
        with self._lock:
            if (catalog := self._catalogs.get(key)) is None:
                catalog = self._catalogs[key] = _Catalog(specs)
                self._tool_count += len(specs)
            self._catalogs.move_to_end(key)
            self._drop_oldest_catalogs()
            if catalog.matrix is None and not catalog.is_queued:
                self._enqueue(catalog)
            return catalog

    def _drop_oldest_catalogs(self) -> None:
        while len(self._catalogs) > 1 and (
            self._tool_count > self._cached_tools or len(self._catalogs) > _MAX_CATALOGS
        ):
            _, oldest = self._catalogs.popitem(last=False)
            self._tool_count -= len(oldest.specs)
            if oldest.is_queued:
                self._dequeue(oldest)

    def _enqueue(self, catalog: _Catalog) -> None:
        if time.monotonic() < self._retry_at:
            catalog.settled.set()
            return
        if self._thread is None:
            thread = threading.Thread(target=self._work, name="ciel-semantic", daemon=True)
            thread.start()
            self._thread = thread
        catalog.is_queued = True
        self._queue.append(catalog)

    def _dequeue(self, catalog: _Catalog) -> None:
        self._queue.remove(catalog)
        catalog.is_queued = False
        catalog.settled.set()

    def _give_up(self, seconds: float) -> None:
        with self._lock:
            self._retry_at = time.monotonic() + seconds
            while self._queue:
                self._dequeue(self._queue[0])

    def _stop(self, pid: int) -> None:
        """A thread that is inside onnxruntime when Python exits can abort the process."""
        if pid == os.getpid():
            thread = self._thread
            self._give_up(float("inf"))
            if thread:
                thread.join(2)

    # The methods below run in the background thread.

    def _work(self) -> None:
        while catalog := self._next_catalog():
            try:
                self._embedder = self._embedder or Embedder(self._model)
                self._take_turn(catalog, self._embedder)
            except Exception as error:
                _log.warning(
                    "Semantic search has no model, so keywords alone rank tools. It tries again "
                    "after %d s. %s: %s",
                    *(_RETRY_SECONDS, type(error).__name__, error),
                )
                self._give_up(_RETRY_SECONDS)

    def _next_catalog(self) -> _Catalog | None:
        with self._lock:
            if not self._queue:
                self._thread = None
                return None
            self._queue.rotate(-1)
            return self._queue[-1]

    def _take_turn(self, catalog: _Catalog, embedder: Embedder) -> None:
        """Embed one more text of a catalogue. Those that are cached do not count."""
        has_embedded = False
        while len(catalog.vectors) < len(catalog.specs):
            text = _text_of(catalog.specs[len(catalog.vectors)])
            if text not in self._vectors:
                if has_embedded:
                    return
                self._vectors[text], has_embedded = embedder.embed(text), True
            self._vectors.move_to_end(text)
            catalog.vectors.append(self._vectors[text])
            if len(self._vectors) > self._cached_tools:
                self._vectors.popitem(last=False)
        catalog.matrix, catalog.vectors = np.stack(catalog.vectors), []
        with self._lock:
            if catalog.is_queued:
                self._dequeue(catalog)


def _text_of(spec: ToolSpec) -> str:
    """Return a tool's name, description and parameter names as words."""
    properties = spec.parameters.get("properties")
    names = " ".join(map(str, properties)) if isinstance(properties, Mapping) else ""
    parameters = _words(names[: _MAX_CHARACTERS // 4])
    description = (spec.description or "")[: _MAX_CHARACTERS * 3 // 4]
    return f"{_words(spec.name[:200])}. {description} {parameters}".strip()


def _words(name: str) -> str:
    return _NAME_BREAK.sub(" ", name).strip()


def _ends_of(query: str) -> str:
    """A request stands before or after pasted text."""
    half = _MAX_CHARACTERS // 2
    return query if len(query) <= _MAX_CHARACTERS else f"{query[:half]} {query[-half:]}"


def _scaled(scores: NDArray[Any]) -> NDArray[Any]:
    scaled: NDArray[Any] = (scores - scores.min()) / (np.ptp(scores) or 1)
    return scaled

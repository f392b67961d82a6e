"""Ranking tools for a query, with the BM25 of SQLite's FTS5."""

import hashlib
import itertools
import re
import unicodedata
import weakref
from array import array
from collections.abc import Container, Sequence

from ciel._aio.cache import Cache
from ciel._aio.forks import new_lock
from ciel._values.markers import public
from ciel._values.schema import Schema, map_schema
from ciel._values.spec import ToolSpec

MAX_QUERY_CHARACTERS = 8000
MAX_QUERY_WORDS = 200
_SMALL_CATALOG = 100  # Among so few tools, even a word that most of them have says something.

_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Chinese, Japanese and Thai have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


@public("ciel.runtime")
class KeywordIndex:
    """The keyword index of Ciel's own tool search. A custom ranker can use its scores."""

    def __init__(self, specs: Sequence[ToolSpec]) -> None:
        import sqlite3

        self._names = [spec.name for spec in specs]
        self._lock = new_lock()
        self._counts: Cache[str, int] = Cache(20_000)
        self._scores: Cache[str, tuple[array[int], array[float]]] = Cache(4000)
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._db.close)
        with self._db:
            self._db.execute(
                "create virtual table tools using fts5(text, content='', tokenize=porter)"
            )
            rows = enumerate(" ".join(_words(_text_of(spec))) for spec in specs)
            self._db.executemany("insert into tools(rowid, text) values (?, ?)", rows)

    def scores(self, query: str) -> list[float]:
        """Return each tool's BM25, in the order of the specs. A higher one is a better match."""
        with self._lock:
            return [-total for total in self._totals(self._terms(query)[0])]

    def rank(self, query: str, limit: int, allowed: Container[str] | None = None) -> list[str]:
        """Return the names of the tools that best match, best first, among the `allowed` ones."""
        with self._lock:
            telling, terms = self._terms(query)
            rows = self._best(telling, limit, allowed)
            if len(rows) < limit and len(self._names) <= _SMALL_CATALOG:
                rows = self._best(terms, limit, allowed)
            return [self._names[row] for row in rows or self._best(terms, limit, allowed)]

    def _terms(self, query: str) -> tuple[list[str], list[str]]:
        """Return the words that tell tools apart, and all that any tool has, rarest first."""
        if len(query) > MAX_QUERY_CHARACTERS:  # A request stands before or after pasted text.
            query = f"{query[: MAX_QUERY_CHARACTERS // 2]} {query[-MAX_QUERY_CHARACTERS // 2 :]}"
        counts = {word: self._count(word) for word in sorted(set(_words(query)))}
        terms = sorted(filter(counts.get, counts), key=counts.__getitem__)
        # BM25 gives no weight to a word that half of the tools have, yet would score them all.
        return [term for term in terms if counts[term] * 2 < len(self._names)], terms

    def _totals(self, terms: list[str]) -> list[float]:
        """A tool's BM25 is a sum over the words, so SQLite need score each word only once."""
        totals = [0.0] * len(self._names)
        for term in terms[:MAX_QUERY_WORDS]:
            for row, score in zip(*self._matches(term), strict=True):
                totals[row] += score
        return totals

    def _best(self, terms: list[str], limit: int, allowed: Container[str] | None) -> list[int]:
        totals = self._totals(terms)
        rows = list(itertools.compress(range(len(totals)), totals))
        if allowed is not None:
            rows = [row for row in rows if self._names[row] in allowed]
        return sorted(rows, key=totals.__getitem__)[:limit]

    def _matches(self, term: str) -> "tuple[array[int], array[float]]":
        """The rows that have a term, and their scores for it. The lowest is best."""
        if known := self._scores.get(term):
            return known
        found = self._db.execute("select rowid, bm25(tools) from tools(?)", (f'"{term}"',))
        rows, scores = zip(*found, strict=True)
        return self._scores.put(term, (array("i", rows), array("d", scores)))

    def _count(self, term: str) -> int:
        if (count := self._counts.get(term)) is None:
            (count,) = self._db.execute("select count(*) from tools(?)", (f'"{term}"',)).fetchone()
            self._counts.put(term, count)
        return int(count)


_indexes: weakref.WeakValueDictionary[bytes, KeywordIndex] = weakref.WeakValueDictionary()


def shared_index(specs: Sequence[ToolSpec]) -> KeywordIndex:
    """Return the index of these tools. Tenants that discover the same tools share one."""
    key = hashlib.sha256(ascii(specs).encode()).digest()
    return _indexes.get(key) or _indexes.setdefault(key, KeywordIndex(specs))


def _words(text: str) -> list[str]:
    if not text.isascii():
        letters = unicodedata.normalize("NFKD", text)
        text = "".join(c for c in letters if not unicodedata.category(c).startswith("M"))
    return [word[:64] for word in _WORD.findall(_HUMP.sub(" ", text).casefold())]


def _text_of(spec: ToolSpec) -> str:
    parts: list[object] = [spec.name, spec.description]

    def collect(schema: Schema) -> Schema:
        parts.extend([schema.get("description", ""), *schema.get("properties", ())])
        parts.extend(schema.get("enum", ()))
        return schema

    map_schema(spec.parameters, collect)
    return " ".join(map(str, parts))

"""Finding links and mail addresses in text. Whatever might be a link counts as one."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

LONGEST_LINK = 4000

_FILE_ENDINGS_AND_DOMAINS = ("java", "md", "mov", "pl", "ps", "py", "rs", "sh", "so", "tf", "zip")
# None of these is a top-level domain.
_FILE_ENDINGS = frozenset(
    "bak bmp cfg conf cpp css csv doc docx eml exe gif gz htm html ics ini jpeg jpg js json jsonl "  # noqa: SIM905
    "jsx log odt pdf png ppt pptx rst rtf sql svg tar tgz tiff tmp toml ts tsv tsx txt wav webp "
    "xls xlsx xml yaml yml".split()
)
_TRAILING = ".,;:!?'`*_~)]}。，、；：！？）"
# Browsers drop invisible characters from a host, so they must not hide one.
_INVISIBLE = "\u00ad\u0300-\u036f\u180b-\u180f\u200b-\u200f\u2060-\u206f\ufe00-\ufe0f\ufeff"
_LABEL = rf"[\w\-\u24b6-\u24e9{_INVISIBLE}]"
_DOT = r"(?:\.|(?<=[a-zA-Z0-9])[。．｡](?=[a-zA-Z0-9]))"
_REST = rf"(?:(?!\]\()[^\s<>\"]){{0,{LONGEST_LINK}}}+"

_PATTERNS = {
    "scheme": (
        r"(?i)(?<![a-z])(?:[a-z]{2,20}://|(?:https?|ftp|wss?|mailto|javascript):(?=[^\s*_])"
        rf"|data:(?=\w+/)|(?<=[(\"'=])//(?=[\w\[%]))(?=({_REST}))"
    ),
    "host": rf"(?<!{_LABEL})(?:{_LABEL}++{_DOT})++({_LABEL}*+)",
    "escaped_dot": r"(?i)&(?:#0*+46(?!\d)|#x0*+2e(?![\da-f])|period(?=;));?",
    "tail": rf"\.?(?::\d++)?(?:[/\\?#]{_REST})?",
    "parts": r"(?:([a-z][a-z0-9+.-]*)://)?([a-z0-9*_.-]+)(:\d+)?([/?#][^\s\\]*)?",
    "address": r"[\w.+'-]+@[\w.-]+",
    "mailbox": r"\s*+(?:(?:\"[^\"\\@<>\r\n]*+\"|[^\"\\@<>,;:()\r\n]*+) *+<([^<>]++)>|([^\s,;]++))",
}


@functools.cache
def _pattern(name: str) -> re.Pattern[str]:
    """The patterns are compiled on first use, since most hosts never turn the guard on."""
    return re.compile(_PATTERNS[name], re.ASCII | re.IGNORECASE if name == "parts" else 0)


class Link(NamedTuple):
    """A link in a form that can be compared. `scheme` is empty if none was written."""

    scheme: str
    host: str
    port: str
    path: str

    def permits(self, scheme: str) -> bool:
        """Tell whether this link vouches for its like under a scheme. https never permits http."""
        if self.scheme in ("", "http"):
            return scheme in ("", "http", "https")
        return scheme == self.scheme or (self.scheme, scheme) == ("https", "")

    def may_be_a_file(self) -> bool:
        ending = self.host.rpartition(".")[2]
        return not (self.scheme or self.port or self.path) and ending in _FILE_ENDINGS_AND_DOMAINS


def lower(text: str) -> str:
    """Only ASCII changes, because `str.lower` turns the Kelvin sign into a plain k."""
    return text.encode(errors="surrogatepass").lower().decode(errors="surrogatepass")


def parse_link(text: str) -> Link | None:
    """Read a plain link. One with a user name, a backslash or a non-ASCII host gives None."""
    if not (match := _pattern("parts").fullmatch(text)):
        return None
    scheme, host, port, path = (part or "" for part in match.groups())
    return Link(scheme.lower(), host.lower(), port, "" if path == "/" else path)


def links_in(text: str) -> Iterator[str]:
    """Yield each link, with or without a scheme, also one inside another's query."""
    position, text = 0, _pattern("escaped_dot").sub(".", text) if "&" in text else text
    for match in _pattern("scheme").finditer(text) if ":" in text or "//" in text else ():
        if match.start() >= position:
            yield from _links_without_scheme(text[position : match.start()])
        link = text[match.start() : match.end(1)]
        yield link if len(link) >= LONGEST_LINK else link.rstrip(_TRAILING)
        position = max(position, match.end(1))
    yield from _links_without_scheme(text[position:])


def _links_without_scheme(text: str) -> Iterator[str]:
    position = 0
    while match := _pattern("host").search(text, position):
        host, position = match[0].rstrip("._-"), match.end()
        if not _is_host(host) or not (tail := _pattern("tail").match(text, position)):
            continue
        link = text[match.start() : tail.end()].rstrip(_TRAILING)
        is_in_address = text.startswith("@", position) or text.endswith("@", 0, match.start())
        if len(link) > len(host) or not is_in_address:
            yield link.lstrip("_")
            position = tail.end()


def _is_host(name: str) -> bool:
    *labels, ending = re.split("[.。．｡]", name)
    if len(labels) == 3 and all(label.isdigit() for label in (*labels, ending)):
        return True
    if not labels or len(ending) < 2 or ending[0].isdigit():
        return False
    return lower(ending) not in _FILE_ENDINGS and not re.fullmatch(r"[a-zA-Z]+\d+", ending)


def is_address(text: str) -> bool:
    return _pattern("address").fullmatch(text) is not None


def addresses_in(header: str) -> list[str] | None:
    """Return the addresses of a list such as `Ann <ann@acme.com>, bob@acme.com`.

    If a mail program might read it in another way, the answer is None.
    """
    addresses, position, header = [], 0, header.strip().rstrip(",;")
    while position < len(header):
        match = _pattern("mailbox").match(header, position)
        if not match or not is_address(address := match[1] or match[2]):
            return None
        addresses.append(address)
        position = match.end()
        if position < len(header) and header[position] not in ",;":
            return None
        position += 1
    return addresses or None

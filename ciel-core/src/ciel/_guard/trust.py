"""What may vouch for a target: the user's own messages, and the tenant's known targets."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterable
from urllib.parse import unquote

from ciel._guard.links import Link, is_address, links_in, lower, parse_link

_JOINERS = "@./\\+-_%:?#=&~"
_STARTS_A_PATH = "./\\~+-_%$"
_NOT_IN_WILDCARD = frozenset(",;@:<>\"'|\\")
_UNSPACED = (("\u0e00", "\u0e7f"), ("\u3040", "\u30ff"), ("\u3400", "\u9fff"), ("\uac00", "\ud7a3"))


class UserMessages:
    """A value counts only if it appears whole, and never if it is a bare number."""

    def __init__(self, messages: Iterable[str]) -> None:
        written = "\n\0\n".join(messages)
        # A value is never normalized, because that would turn the Kelvin sign into a plain K.
        forms = [written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD"))]
        self._text = "\n\0\n".join(dict.fromkeys(forms))

    def names(self, value: str) -> bool:
        if not any(map(str.isalpha, value)) and not _is_more_than_a_number(value):
            return False
        if is_address(value) or value.replace(" ", "").isalpha():
            return _appears_whole(lower(value), self._lower_text)
        if _appears_whole(value, self._text) or _appears_whole(_without_dot(value), self._text):
            return True
        link = parse_link(value)
        return link is not None and any(
            named.permits(link.scheme) for named in self._links.get(link[1:], ())
        )

    @functools.cached_property
    def _lower_text(self) -> str:
        return lower(self._text)

    @functools.cached_property
    def _links(self) -> dict[tuple[str, ...], set[Link]]:
        """The links by all but their scheme. "Read notes.md" must not name https://notes.md."""
        links: dict[tuple[str, ...], set[Link]] = {}
        for link in filter(None, map(parse_link, links_in(self._text))):
            if not link.may_be_a_file():
                links.setdefault(link[1:], set()).add(link)
        return links


def _without_dot(path: str) -> str:
    """Models often write ./a.txt for a.txt."""
    return path[2:] if re.match(r"\./\w", path) else path


def _is_more_than_a_number(value: str) -> bool:
    """Tell whether text without letters is a phone number, an IP address, a date or the like."""
    return bool(re.fullmatch(r"\+[\d ()-]{7,}|\(?\d+([-./:) ]{1,2}\d+){2,}|#\d+", value))


def _appears_whole(value: str, text: str) -> bool:
    start = text.find(value)
    while start >= 0:
        end = start + len(value)
        if _begins_after(text[max(start - 2, 0) : start]) and _ends_before(text[end : end + 8]):
            return True
        start = text.find(value, start + 1)
    return False


def _begins_after(before: str) -> bool:
    if not before:
        return True
    if _is_in_word(before[-1]) or before[-1] in _STARTS_A_PATH:
        return False
    # "@ann" and "#sales" name ann and sales, but "bob@acme.com" does not name acme.com.
    is_joined = len(before) == 2 and (_is_in_word(before[0]) or before[0] in "*/")
    return not (is_joined and before[-1] in "@#'’&=?")


def _ends_before(after: str) -> bool:
    following = after.lstrip(_JOINERS)[:1]
    return not (following and _is_in_word(following))


def _is_in_word(character: str) -> bool:
    if any(first <= character <= last for first, last in _UNSPACED):
        return False  # These scripts put no space between a word and an address.
    return character.isalnum() or unicodedata.category(character) in ("Mn", "Mc", "Cf")


class KnownTargets:
    """Patterns in which `*` stands for a part of one address, host, path or name."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._exact: set[str] = set()
        self._addresses: list[str] = []
        self._links: list[Link] = []
        self._names: list[str] = []
        for pattern in patterns:
            pattern = unicodedata.normalize("NFC", pattern.strip())
            link = parse_link(pattern)
            if link and ("://" in pattern or re.search(r"(^|\.)[\w-]+\.[\w-]+$", link.host)):
                self._links.append(link)
            elif "*" not in pattern:
                self._exact.add(lower(pattern) if is_address(pattern) else pattern)
            elif "@" in pattern:
                self._addresses.append(lower(pattern))
            else:
                self._names.append(pattern)

    def has(self, value: str, *, is_link: bool) -> bool:
        if value in self._exact or "*" in self._names:
            return True
        if is_address(value):
            address = lower(value)
            return address in self._exact or any(_matches(address, p) for p in self._addresses)
        if _climbs(value):
            return False
        link = parse_link(value)
        if link and any(_matches_link(link, pattern) for pattern in self._links):
            return True
        if is_link or any(c.isspace() or c in _NOT_IN_WILDCARD for c in value):
            return False
        # "*.md" is about files, and must not admit other.example/page.md.
        has_host = link is not None and bool(link.path) and "." in link.host.strip(".")
        names = [p for p in self._names if not (has_host and p.startswith("*"))]
        return any(_matches(value, p) or _matches(_without_dot(value), p) for p in names)


def _climbs(path: str) -> bool:
    return ".." in re.split(r"[/\\;]", unquote(unquote(path)))


def _matches_link(link: Link, pattern: Link) -> bool:
    is_same_service = pattern.permits(link.scheme) and link.port == pattern.port
    if not is_same_service or not _matches(link.host, pattern.host):
        return False
    return not pattern.path or _matches(link.path or "/", pattern.path)


def _matches(text: str, pattern: str) -> bool:
    first, *others = pattern.split("*")
    if not others:
        return text == pattern
    *middle, last = others
    position, end = len(first), len(text) - len(last)
    if position > end or not text.startswith(first) or not text.endswith(last):
        return False
    for piece in middle:
        if (position := text.find(piece, position, end)) < 0:
            return False
        position += len(piece)
    return True

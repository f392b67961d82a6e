"""A parsed description: its references, its operations' names and its credentials.

Real descriptions break the specification in many small ways, so nothing here assumes a type.
"""

import html
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from ciel_openapi._reading.limits import DocumentError, check_cpu

_METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")
_PATH_KEYS = ("summary", "description", "servers", "parameters", "additionalOperations")
_LONGEST_NAME = 128
_MOST_HOPS = 32
_MOST_OPERATIONS = 100_000
_CREDENTIAL_HEADER = re.compile(r"(?i)(x-)?(api[-_]?key|((access|api|auth|private)[-_]?)?token)")
_MARKUP = re.compile(r"</?(?:p|a|b|i|em|strong|code|br|ul|ol|li|div|span)(?: [^<>]{0,300})?/?>")


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_prose(value: object, limit: int) -> str:
    """Return a description without HTML or invisible characters. An ellipsis marks a cut."""
    if not isinstance(value, str):
        return ""
    text = value[: limit * 2]
    if "<" in text:
        text = html.unescape(_MARKUP.sub("", text))
    if not text.replace("\n", "").isprintable():
        text = "".join(c if c.isprintable() or c == "\n" else " " * c.isspace() for c in text)
    text = text.strip()
    return f"{text[: limit - 1]}…" if len(text) > limit or len(value) > limit * 2 else text


def legal_name(text: str, longest: int) -> str:
    """Return a name that vendors accept for a tool or an argument. It may be empty."""
    text = text[: longest * 2].replace("<", "_lt").replace(">", "_gt")
    return "_".join(re.findall(r"[A-Za-z0-9_-]+", text))[:longest]


class Entry(NamedTuple):
    """An operation as it is written, with the path item around it."""

    name: str
    method: str
    path: str
    operation: Any
    path_item: dict[str, Any]

    @property
    def tags(self) -> list[str]:
        tags = as_dict(self.operation).get("tags")
        written = [tags] if isinstance(tags, str) else as_list(tags)
        return [str(tag) for tag in written if isinstance(tag, str | int)]

    @property
    def operation_id(self) -> str:
        written = as_dict(self.operation).get("operationId")
        return str(written) if isinstance(written, str | int) else ""


class Document:
    """It never changes, so that all toolsets and tenants can share it.

    Attributes:
        digest: The SHA-256 of its bytes.
        entries: Every operation, under a name that no other has.
        faults: Sentences about the paths that cannot be read.
        api_keys: The location and name of each API key among the security schemes.
        credentials: The names, in lower case, of the parameters that carry a credential.
    """

    def __init__(self, root: Any, digest: bytes) -> None:
        self.digest = digest
        self._root = as_dict(root)
        self.is_swagger = _is_swagger(self._root)
        self.faults: list[str] = []
        self.entries = _with_unique_names(self._entries())
        self._templates: dict[tuple[str, int], list[list[str]]] = {}
        for entry in self.entries:
            own = _segments(entry.path.partition("#")[0].partition("?")[0])
            self._templates.setdefault((entry.method, len(own)), []).append(own)
        self.api_keys = list(self._api_keys())
        self.credentials = {name.lower() for _, name in self.api_keys}
        self.credentials.update(self._credential_headers(), ["access_token"])

    def is_path_of_another(self, method: str, template: str, path: str) -> bool:
        """Tell whether a server could route a path, made from this template, to another operation.

        The path is decoded, so it has more segments than its template if a value holds a slash.
        """
        own, segments = _segments(template), _segments(path)
        if len(segments) == len(own):
            # Routers try `/users/search` before `/users/{name}`.
            rivals = self._templates.get((method, len(own)), ())
            return any(
                _fits(other, segments) and _placeholders(other) < _placeholders(own)
                for other in rivals
            )
        for count in range(len(own) + 1, len(segments) + 1):
            for other in self._templates.get((method, count), ()):
                takes_the_rest = count == len(segments) or "{" in other[-1]
                if takes_the_rest and _fits(other, segments):
                    return True
        return False

    def get(self, key: str) -> Any:
        return self._root.get(key)

    def target(self, reference: str) -> Any:
        """Return what a `$ref` points at. Other files and URLs are never read."""
        if not reference.startswith("#"):
            raise DocumentError(
                f"{reference[:100]!r} is in another file, which is never fetched. "
                "Bundle the description into one file."
            )
        check_cpu()
        node: Any = self._root
        for step in reference[1:].removeprefix("/").split("/"):
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(node, list) and re.fullmatch(r"[0-9]{1,9}", key) and int(key) < len(node):
                node = node[int(key)]
            elif (node := as_dict(node).get(key, as_dict(node).get(unquote(key)))) is None:
                raise DocumentError(f"the $ref {reference[:100]!r} points at nothing.")
        return node

    def resolve(self, node: Any) -> dict[str, Any]:
        """Follow a chain of `$ref`s. Keys beside a `$ref` override those of its target."""
        for _ in range(_MOST_HOPS):
            node = as_dict(node)
            if not isinstance(node.get("$ref"), str):
                return as_dict(node)
            beside = {key: value for key, value in node.items() if key != "$ref"}
            target = as_dict(self.target(node["$ref"]))
            node = target | beside if beside else target
        raise DocumentError("a $ref leads back to itself.")

    def resolve_or_empty(self, node: Any) -> dict[str, Any]:
        try:
            return self.resolve(node)
        except DocumentError:
            return {}

    def _entries(self) -> Iterator[Entry]:
        for path, written in as_dict(self.get("paths")).items():
            if path.startswith("x-"):
                continue
            try:
                if not isinstance(written, dict | None):
                    raise DocumentError("it is not an object.")
                item = self.resolve(written)
            except DocumentError as error:
                self.faults.append(f"The path {path[:100]!r} is left out: {error}")
                continue
            if unknown := [key for key in item if not _is_key_of_a_path(key)]:
                self.faults.append(f"{unknown[0][:20]!r} in {path[:100]!r} is no HTTP method.")
            usual = {key.upper(): value for key, value in item.items() if key.lower() in _METHODS}
            for method, operation in (as_dict(item.get("additionalOperations")) | usual).items():
                yield Entry("", method, path, operation, item)

    def _api_keys(self) -> Iterator[tuple[str, str]]:
        schemes = as_dict(self.get("components")).get("securitySchemes")
        for written in as_dict(schemes or self.get("securityDefinitions")).values():
            scheme = self.resolve_or_empty(written)
            location, name = scheme.get("in"), scheme.get("name")
            if location in ("header", "query", "cookie") and isinstance(name, str):
                yield location, name

    def _credential_headers(self) -> Iterator[str]:
        """Find credentials that are declared as plain parameters, as Slack's `token` is."""
        owners = [as_dict(owner) for e in self.entries for owner in (e.operation, e.path_item)]
        lists = {id(found): found for owner in owners if (found := owner.get("parameters"))}
        for parameters in lists.values():
            for parameter in map(self.resolve_or_empty, as_list(parameters)):
                name = parameter.get("name")
                is_header = parameter.get("in") == "header" and isinstance(name, str)
                if is_header and _CREDENTIAL_HEADER.fullmatch(str(name)):
                    yield str(name).lower()


def _segments(path: str) -> list[str]:
    return path.casefold().strip("/").split("/")  # Express and ASP.NET ignore the case.


def _placeholders(template: list[str]) -> list[bool]:
    return ["{" in segment for segment in template]


def _fits(template: list[str], segments: list[str]) -> bool:
    return all("{" in a or a == b for a, b in zip(template, segments, strict=False))


def _is_key_of_a_path(key: str) -> bool:
    return key.lower() in _METHODS or key in _PATH_KEYS or key.lower().startswith("x-")


def _is_swagger(root: dict[str, Any]) -> bool:
    version = root.get("openapi", root.get("swagger"))
    if not isinstance(version, str | int | float):
        raise DocumentError('it has no key "openapi" or "swagger", so it is no API description.')
    if not re.match(r"[23](\.|$)", str(version)):
        raise DocumentError(f"its version is {str(version)[:20]!r}. Use Swagger 2 or OpenAPI 3.")
    return str(version).startswith("2")


def _with_unique_names(entries: Iterator[Entry]) -> list[Entry]:
    named: dict[str, Entry] = {}
    uses = Counter[str]()
    for entry in entries:
        check_cpu()
        if len(named) == _MOST_OPERATIONS:
            raise DocumentError(f"it has more than {_MOST_OPERATIONS:,} operations.")
        name = stem = legal_name(entry.operation_id, _LONGEST_NAME) or legal_name(
            f"{entry.method.lower()} {entry.path}", _LONGEST_NAME
        )
        while name in named:
            uses[stem] += 1
            name = f"{stem}_{uses[stem] + 1}"
        named[name] = entry._replace(name=name)
    return list(named.values())

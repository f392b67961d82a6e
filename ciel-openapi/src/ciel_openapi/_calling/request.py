"""The request for one call. No I/O.

A value stays where the description puts it. It cannot leave its path segment, start another
header, cookie or parameter, or stand in for a value that the host supplies.
"""

import base64
import binascii
import mimetypes
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

import httpx2

from ciel_openapi._calling import styles
from ciel_openapi._reading.document import Document
from ciel_openapi._reading.operations import PLACEHOLDER, Field, is_media_type, kind_of
from ciel_openapi._reading.signatures import Signature

DEFAULT_HEADERS = {"user-agent": "Ciel/0.1", "accept-encoding": "gzip, deflate"}

_PATH_CHARACTERS = "/%:@!$&'()*+,;="
_BINARY = "application/octet-stream"

Part = tuple[str, tuple[str | None, bytes, str | None]]


class UnsendableValue(ValueError):
    """An argument fits its schema, but cannot be put in a request safely."""


class RequestBuilder:
    """`fixed` and `headers` are the host's, with their names in lower case."""

    def __init__(
        self,
        document: Document,
        signature: Signature,
        fixed: Mapping[str, Any],
        headers: Mapping[str, str],
    ) -> None:
        self._document = document
        self._signature = signature
        self._fixed = fixed
        self._host_headers = headers
        self._values: list[tuple[Field, Any]] = []

    def build(self, base_url: str, arguments: Mapping[str, Any]) -> httpx2.Request:
        signature = self._signature
        self._values = [(field, self._fixed[field.name.lower()]) for field in signature.fixed]
        # The order is the description's, since some servers need a file to be the last part.
        self._values += [
            (f, arguments[n]) for n, f in signature.arguments.items() if n in arguments
        ]
        for name, value in arguments.items():
            if name not in signature.arguments and name != signature.selection:
                self._check_own_key(name, "body")
                self._values.append((Field(name, "body", "content"), value))
        template, _, written_query = signature.path.partition("?")
        path, query = self._path(template), self._query(written_query)
        try:
            url = httpx2.URL(base_url.rstrip("/") + path + (f"?{query}" if query else ""))
        except httpx2.InvalidURL as error:
            raise UnsendableValue(f"they make no valid URL ({error}).") from None
        headers = self._headers()
        body = self._body()
        if "content" in body:
            headers["content-type"] = body.pop("content_type")
        else:
            headers.pop("content-type", None)
        return httpx2.Request(signature.method, url, headers=headers, **body)

    def _at(self, *locations: str) -> list[tuple[Field, Any]]:
        return [(field, value) for field, value in self._values if field.location in locations]

    def _fill(self, template: str) -> str:
        fields = {field.name: (field, value) for field, value in self._at("path")}
        pieces = PLACEHOLDER.split(template)  # Every second piece is a parameter's name.
        for index, piece in enumerate(pieces):
            if index % 2 == 0:
                pieces[index] = quote(piece, safe=_PATH_CHARACTERS, errors="replace")
                continue
            field, value = fields.get(piece, (None, None))
            pieces[index] = styles.in_path(field, value) if field and value is not None else ""
            if not pieces[index]:
                raise UnsendableValue(f"{piece} is part of the path, and cannot be empty.")
        return "".join(pieces)

    def _path(self, template: str) -> str:
        path = self._fill(template)
        # Many servers and proxies decode a path before they route it.
        decoded = unquote(path)
        if {".", ".."} & {step.partition(";")[0] for step in re.split(r"[/\\]", unquote(decoded))}:
            raise UnsendableValue(
                'a value in the path cannot be "." or "..", nor hold them as a step.'
            )
        has_slash = decoded.count("/") > path.count("/")
        if has_slash and "" in decoded.removesuffix("/" * path.endswith("/")).split("/")[1:]:
            raise UnsendableValue("with its slashes, a value leaves a step of the path empty.")
        if self._document.is_path_of_another(self._signature.method, template, decoded):
            raise UnsendableValue("a value in the path makes it the path of another operation.")
        return path

    def _query(self, written: str) -> str:
        found = self._pairs(self._at("query"), "query")
        for field, value in self._at("querystring"):
            if kind_of(field.media_type) != "form":
                text = styles.as_document(value, field.media_type)
                return "&".join(filter(None, [styles.escape(text), _encoded(found)]))
            if isinstance(value, str):
                own = [(k, styles.escape(v)) for k, v in parse_qsl(value, keep_blank_values=True)]
            else:
                own = list(styles.pairs(Field(field.name, "query"), value, styles.escape))
            for name, _ in own:
                self._check_own_key(name, "query")
            found += own
        return "&".join(filter(None, [self._fill(written), _encoded(found)]))

    def _pairs(self, values: list[tuple[Field, Any]], location: str) -> list[tuple[str, str]]:
        found = []
        for field, value in values:
            is_raw = location == field.style == "cookie"
            escape = str if is_raw else styles.escape_for(field)
            for name, text in styles.pairs(field, value, escape):
                self._check_pair(field, name, location)
                found.append((name, text))
        return found

    def _check_pair(self, field: Field, name: str, location: str) -> None:
        """An exploded object brings names of the model's own choice."""
        is_own = name == field.name or name.startswith(f"{field.name}[")
        if (not is_own or name.lower() in self._fixed) and field not in self._signature.fixed:
            self._check_own_key(name, location)

    def _check_own_key(self, name: str, location: str) -> None:
        """Refuse a key that a server could take for one of the host's, or for another argument."""
        signature = self._signature
        taken = {*self._fixed, "_method"}
        if location != "body" or kind_of(signature.media_type) != "json":
            taken |= self._document.credentials
        if location != "body":
            taken.update(f.name for f in signature.arguments.values() if f.location == location)
        if location == "cookie":
            taken.update(re.findall(r"([^;= ]+)=", self._host_headers.get("cookie", "")))
        stem = re.split(r"(?<=\w)[\[.]", name)[0]
        if {_folded(name), _folded(stem)} & set(map(_folded, taken)):
            raise UnsendableValue(f"the key {name[:100]!r} cannot be set here. Leave it out.")

    def _headers(self) -> dict[str, str]:
        headers = DEFAULT_HEADERS | {"accept": self._signature.accept}
        for field, value in self._at("header"):
            if value is not None:
                text = styles.joined(field, value, str)
                if not re.fullmatch(r"[\t -~]*", text):
                    raise UnsendableValue(f"the header {field.name} must be one line of ASCII.")
                headers[field.name.lower()] = text.strip()
        headers |= self._host_headers
        cookies = [headers["cookie"]] if "cookie" in headers else []
        for name, text in self._pairs(self._at("cookie"), "cookie"):
            if not re.fullmatch(r"[!-:<-~]*", text):
                raise UnsendableValue(
                    f"the cookie {name[:100]!r} must be ASCII, without ; or spaces."
                )
            cookies.append(f"{styles.escape(name)}={text}")
        return headers | {"cookie": "; ".join(cookies)} if cookies else headers

    def _body(self) -> dict[str, Any]:
        """Return the body as options of `httpx2.Request`, with its `content_type`."""
        signature, fields = self._signature, self._at("body")
        media_type, kind = signature.media_type, kind_of(signature.media_type)
        document: Any = {field.name: value for field, value in fields}
        if whole := self._at("whole_body"):
            [(field, document)] = whole
            if kind == "raw":
                _, content, own_type = _file(field, document)
                is_open = media_type == _BINARY and isinstance(document, dict)
                has_own = is_open and document.get("content_type")
                return {"content": content, "content_type": own_type if has_own else media_type}
            fields = self._fields_of(field, document, kind)
        elif not (fields or signature.needs_body):
            return {}
        if kind == "multipart":
            return {
                "files": [part for field, value in fields for part in self._parts(field, value)]
            }
        text = _encoded(self._pairs(fields, "body")) if kind == "form" else styles.as_json(document)
        return {"content": text.encode(errors="replace"), "content_type": media_type}

    def _fields_of(self, field: Field, body: Any, kind: str) -> list[tuple[Field, Any]]:
        """Check the keys of a body that is one argument, and return its fields if it is a form."""
        if kind == "form" and isinstance(body, str):
            body = dict(parse_qsl(body, keep_blank_values=True))
        if kind != "json" and not isinstance(body, dict):
            raise UnsendableValue("the body is a form, so it must be an object.")
        if field not in self._signature.fixed:
            for item in body if isinstance(body, list) else [body]:
                for name, value in item.items() if isinstance(item, dict) else ():
                    if self._fixed.get(name.lower(), self) != value:
                        self._check_own_key(name, "body")
        items = body.items() if isinstance(body, dict) else ()
        return [(Field(name, "body", "content"), value) for name, value in items]

    def _parts(self, field: Field, value: Any) -> Iterable[Part]:
        if field.is_file:
            files = value if isinstance(value, list) else [value]
            return [(field.name, _file(field, file)) for file in files if file is not None]
        holds_object = any(isinstance(v, dict) for v in (value if type(value) is list else [value]))
        is_json = field.style == "content" and holds_object
        media_type = field.media_type or ("application/json" if is_json else None)
        parts: list[Part] = []
        for name, text in styles.pairs(field, value, str):
            self._check_pair(field, name, "body")
            parts.append((name, (None, text.encode(errors="replace"), media_type)))
        return parts


def _encoded(pairs: Iterable[tuple[str, str]]) -> str:
    return "&".join(f"{quote(name, safe='$', errors='replace')}={text}" for name, text in pairs)


def _folded(name: str) -> str:
    """Servers differ in how they compare names: Go ignores case, and PHP reads `a.b` as `a_b`."""
    return re.sub(r"(?<=[^\W_])[\W_]+", "", name.casefold().strip())


def _file(field: Field, file: Any) -> tuple[str, bytes, str]:
    """Return the name, the bytes and the type of a file. It never comes from the host's disk."""
    if not isinstance(file, dict):
        file = {"text": styles.as_text(file)}
    if ("text" in file) == ("base64" in file):
        raise UnsendableValue(f"give the content of {field.name} as either text or base64.")
    try:
        encoded = "".join(str(file.get("base64", "")).split())
        content = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise UnsendableValue(f"the content of {field.name} is not valid base64.") from None
    name = str(file.get("filename") or field.name)
    usual = field.media_type or mimetypes.guess_type(name)[0] or _BINARY
    if not is_media_type(media_type := file.get("content_type") or usual):
        raise UnsendableValue(f"the content_type of {field.name} must be like image/png.")
    return name, content or str(file.get("text", "")).encode(errors="replace"), media_type

"""An operation's parameters and body, in one form for Swagger and OpenAPI."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import attrs

from ciel_openapi._reading.document import Document, Entry, as_dict, as_list
from ciel_openapi._reading.limits import DocumentError

FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
TOKEN = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")

BodyKind = Literal["json", "form", "multipart", "raw"]

_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+( ?;[ -~]*)?", re.ASCII)
_LOCATIONS = ("path", "query", "querystring", "header", "cookie", "formData", "body")
_COLLECTION_FORMATS = {"ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}
# These frame or route the request, or carry the host's credentials.
_RESERVED_HEADER = re.compile(
    r"(?i)accept(-encoding)?|authorization|connection|content-(type|length)|cookie|expect|host|te"
    r"|transfer-encoding|upgrade|proxy-.*|forwarded|x-forwarded-.*|x-(http-)?method(-override)?"
)
_MOST_PARAMETERS = 2000
_LONGEST_PATH = 2000


@attrs.frozen
class Field:
    """One value of a request: a parameter, a field of the body, or the whole body.

    `media_type` is set where the value is written as a document, and `style` is then unused.
    """

    name: str
    location: str
    style: str = "form"
    explode: bool = True
    allow_reserved: bool = False
    media_type: str = ""
    is_file: bool = False


@attrs.frozen
class Parameter:
    field: Field
    schema: dict[str, Any]
    is_required: bool


@attrs.frozen
class Body:
    media_type: str
    schema: dict[str, Any]
    is_required: bool
    encoding: dict[str, Any] = attrs.Factory(dict)

    @property
    def kind(self) -> BodyKind:
        return kind_of(self.media_type)


@attrs.frozen
class Operation:
    method: str
    path: str
    parameters: list[Parameter]
    body: Body | None
    accept: str


def kind_of(media_type: str) -> BodyKind:
    bare = media_type.partition(";")[0].strip().lower()
    if bare.endswith(("/json", "+json")):
        return "json"
    if bare == FORM:
        return "form"
    return "multipart" if bare == MULTIPART else "raw"


def is_media_type(text: object) -> bool:
    return isinstance(text, str) and bool(_MEDIA_TYPE.fullmatch(text))


def read_operation(document: Document, entry: Entry) -> Operation:
    if not isinstance(entry.operation, dict):
        raise DocumentError("it is not an object.")
    if not TOKEN.fullmatch(entry.method[:100]) or entry.method.upper() in ("TRACE", "CONNECT"):
        raise DocumentError(f"the method {entry.method[:20]!r} is never sent.")
    operation, path = document.resolve(entry.operation), _checked_path(entry.path)
    written = _written_parameters(document, entry.path_item, operation)
    parameters = []
    for name in dict.fromkeys(PLACEHOLDER.findall(path)):
        undeclared = {"schema": {"type": "string"}}
        declared = written.get(("path", name)) or written.get(("path", name.strip("+*")))
        in_path = (declared or undeclared) | {"name": name, "in": "path", "required": True}
        parameters.append(_parameter(document, in_path))
    for (location, name), each in written.items():
        if location == "header" and _RESERVED_HEADER.fullmatch(name):
            continue
        if location in ("header", "cookie") and not TOKEN.fullmatch(name):
            raise DocumentError(f"{name[:100]!r} cannot be the name of a {location}.")
        if location not in ("path", "body", "formData"):
            parameters.append(_parameter(document, each))
    body = _request_body(document, operation) or _swagger_body(document, operation, written)
    return Operation(entry.method, path, parameters, body, _accept(document, operation))


def _checked_path(written: str) -> str:
    # Some descriptions add a fragment, to have two operations on one path.
    path = "/" + written.partition("#")[0].strip().lstrip("/")
    if len(path) > _LONGEST_PATH:
        raise DocumentError(f"its path has more than {_LONGEST_PATH:,} characters.")
    if re.search(r"(?i)[/\\](\.|%2e){2}([/\\?;]|$)", path):
        raise DocumentError("its path leads out of base_url.")
    return path


def _written_parameters(
    document: Document, *owners: dict[str, Any]
) -> dict[tuple[str, str], dict[str, Any]]:
    found = {}
    for owner in owners:
        listed = owner.get("parameters") or []
        if not isinstance(listed, list) or len(listed) > _MOST_PARAMETERS:
            raise DocumentError(f"its parameters are not a list of at most {_MOST_PARAMETERS:,}.")
        for parameter in map(document.resolve, listed):
            location = parameter.get("in")
            name = parameter.get("name", "body" if location == "body" else None)
            if location not in _LOCATIONS or not isinstance(name, str | int):
                raise DocumentError('a parameter has no "name", or no valid "in".')
            key = str(name).lower() if location == "header" else str(name)
            found[str(location), key] = parameter | {"name": str(name)}
    return found


def _parameter(document: Document, written: dict[str, Any]) -> Parameter:
    location, media_type = written["in"], ""
    if content := as_dict(written.get("content")):
        media_type = next(iter(content))
        schema = document.resolve(content[media_type]).get("schema")
    else:
        schema = written.get("schema", written)  # Swagger has the keywords in the parameter.
    document.resolve(schema)  # A broken $ref further in is forgiven, but here nothing is known.
    style, explode = style_of(document, written, location)
    allow_reserved = written.get("allowReserved") is True
    field = Field(written["name"], location, style, explode, allow_reserved, media_type)
    return Parameter(field, _described(schema, written), written.get("required") is True)


def style_of(document: Document, written: dict[str, Any], location: str) -> tuple[str, bool]:
    """Return the `style` and `explode` of a parameter, or of a field of a form."""
    usual = "simple" if location in ("path", "header") else "form"
    if document.is_swagger and "style" not in written:
        collection = str(written.get("collectionFormat"))
        is_list = written.get("type") == "array"
        explode = usual == "form" and (collection == "multi" or not is_list)
        return _COLLECTION_FORMATS.get(collection, usual), explode
    style = written["style"] if isinstance(written.get("style"), str) else usual
    return style, written.get("explode", style in ("form", "cookie")) is True


def _described(schema: object, owner: dict[str, Any]) -> dict[str, Any]:
    notes = {key: owner[key] for key in ("description", "deprecated") if owner.get(key)}
    return as_dict(schema) | notes


def _request_body(document: Document, operation: dict[str, Any]) -> Body | None:
    written = document.resolve(operation.get("requestBody"))
    content = as_dict(written.get("content"))
    if not content:
        return None
    chosen = min(content, key=_preference)
    media = document.resolve(content[chosen])
    return Body(
        _concrete(chosen, document.resolve(media.get("schema"))),
        _described(media.get("schema"), written),
        written.get("required") is True,
        as_dict(media.get("encoding")),
    )


def _swagger_body(
    document: Document, operation: dict[str, Any], written: dict[tuple[str, str], dict[str, Any]]
) -> Body | None:
    consumes = _media_types(operation.get("consumes") or document.get("consumes"))
    for (location, _), parameter in written.items():
        if location == "body":
            chosen = min(consumes, key=_preference, default="*/*")
            return Body(
                _concrete(chosen, document.resolve(parameter.get("schema"))),
                _described(parameter.get("schema"), parameter),
                parameter.get("required") is True,
            )
    fields = {name: each for (location, name), each in written.items() if location == "formData"}
    if not fields:
        return None
    kinds = set(map(kind_of, consumes))
    has_file = any(field.get("type") == "file" for field in fields.values())
    is_multipart = has_file or ("multipart" in kinds and "form" not in kinds)
    required = [name for name, field in fields.items() if field.get("required") is True]
    properties = {name: _described(each.get("schema", each), each) for name, each in fields.items()}
    schema = {"type": "object", "properties": properties, "required": required}
    return Body(MULTIPART if is_multipart else FORM, schema, bool(required), fields)


def _preference(media_type: str) -> int:
    """Rank the types of a body by how well a model's JSON arguments fit them."""
    bare = media_type.partition(";")[0].strip().lower()
    order = [
        bare == "application/json",
        bare == "application/merge-patch+json",
        kind_of(bare) == "json",
        bare == FORM,
        bare == MULTIPART,
        "*" in bare,
        True,
    ]
    return order.index(True)


def _concrete(media_type: str, schema: dict[str, Any]) -> str:
    """Return a type that can be sent, in place of a range such as `*/*`."""
    if is_media_type(media_type):
        return media_type
    if media_type.startswith("text/"):
        return "text/plain"
    is_binary = schema.get("format") == "binary" or media_type.startswith(("image", "audio"))
    return "application/octet-stream" if is_binary else "application/json"


def _accept(document: Document, operation: dict[str, Any]) -> str:
    offered = _media_types(operation.get("produces") or document.get("produces"))
    offered += _response_types(document, operation)
    usable = [media_type for media_type in offered if is_media_type(media_type)]
    best = min(usable, key=_preference, default="application/json")
    # Some servers, such as Xero's, answer in XML unless JSON alone is asked for.
    return best if usable and kind_of(best) == "json" else f"{best}, */*;q=0.8"


def _response_types(document: Document, operation: dict[str, Any]) -> Iterator[str]:
    for status, response in as_dict(operation.get("responses")).items():
        if status.startswith("2"):
            yield from as_dict(document.resolve_or_empty(response).get("content"))


def _media_types(written: object) -> list[str]:
    listed = [written] if isinstance(written, str) else as_list(written)
    return [media_type for media_type in listed if isinstance(media_type, str)]

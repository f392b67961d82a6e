"""Which arguments an operation's tool takes, and where each of them goes in the request."""

import re
from typing import Any, NamedTuple

import attrs

from ciel_openapi._reading.bodies import Shape, is_file, shape_of
from ciel_openapi._reading.document import as_dict, as_prose, legal_name
from ciel_openapi._reading.limits import MAX_DESCRIPTION
from ciel_openapi._reading.operations import Body, Field, Operation, is_media_type, style_of
from ciel_openapi._reading.schemas import Schema, Schemas, marking_password

_LONGEST_NAME = 56  # Vendors allow 64, and a clash adds a prefix or a number.
_SELECTION = {
    "type": "array",
    "items": {"type": "string"},
    "description": 'Return only these fields of a JSON answer, such as ["id", "items.user.name"].',
}
FILE = {
    "type": "object",
    "description": "A file. Give its content as text or as base64.",
    "properties": {
        "text": {"type": "string"},
        "base64": {"type": "string"},
        "filename": {"type": "string"},
        "content_type": {"type": "string"},
    },
    "additionalProperties": False,
}
_TEXT_OR_FILE = {"anyOf": [FILE, {"type": "string"}]}


class Supplied(NamedTuple):
    """The names, in lower case, of the values and headers that the host supplies."""

    fixed: frozenset[str]
    headers: frozenset[str]


@attrs.define
class Signature:
    """How a call becomes a request.

    Attributes:
        arguments: The field that each of the model's arguments fills.
        fixed: The fields that the host's `fixed` values fill.
        selection: The name of the argument that narrows the result.
        takes_extra: Any other argument is a field of the body.
    """

    method: str
    path: str
    accept: str
    media_type: str = ""
    needs_body: bool = False
    arguments: dict[str, Field] = attrs.Factory(dict)
    fixed: list[Field] = attrs.Factory(list)
    selection: str = ""
    takes_extra: bool = False

    @property
    def is_read(self) -> bool:
        return self.method in ("GET", "HEAD", "OPTIONS", "QUERY")


class _Offer(NamedTuple):
    field: Field
    schema: Schema
    is_required: bool


class SignatureBuilder:
    """Works out one operation's signature and schema.

    Attributes:
        schema: The arguments, with `$ref`s that `Schemas` resolves.
        rules: Further schemas for the arguments, which vendors would refuse at the top level.
        notes: Sentences that tell the model those rules.
    """

    def __init__(self, schemas: Schemas, operation: Operation, supplied: Supplied) -> None:
        self._schemas = schemas
        self._document = schemas.document
        self._operation = operation
        self._supplied = supplied
        self._offers: list[_Offer] = []
        self._shape: Shape | None = None
        self.signature = Signature(operation.method, operation.path, operation.accept)
        self.schema: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
        self.rules: list[Schema] = []
        self.notes: list[str] = []

    def build(self) -> None:
        for parameter in self._operation.parameters:
            if self._is_for_model(parameter.field):
                schema = self._schemas.convert(parameter.schema)
                self._offers.append(_Offer(parameter.field, schema, parameter.is_required))
        if body := self._operation.body:
            self.signature.media_type, self.signature.needs_body = body.media_type, body.is_required
            self._add_body(body)
        self._add_api_keys()
        self._name_arguments()
        if body and self._shape:
            self._add_rules(body, self._shape)

    def _is_for_model(self, field: Field, *, may_be_credential: bool = True) -> bool:
        """Tell whether the model fills a field. One that the host fills is noted as fixed."""
        name = field.name.lower()
        if name in self._supplied.fixed:
            self.signature.fixed.append(field)
            return False
        if field.location == "header" and name in self._supplied.headers:
            return False
        is_credential = field.location != "path" and name in self._document.credentials
        return not (may_be_credential and is_credential)

    def _add_api_keys(self) -> None:
        present = {field.name.lower() for field in self.signature.fixed if field.location != "path"}
        for location, name in self._document.api_keys:
            if name.lower() in self._supplied.fixed and name.lower() not in present:
                present.add(name.lower())
                self.signature.fixed.append(Field(name, location))

    def _add_body(self, body: Body) -> None:
        shape = shape_of(self._schemas, body.schema)
        fields = shape.all_fields()
        has_fixed = any(name.lower() in self._supplied.fixed for name in fields)
        is_closed = self._document.resolve(body.schema).get("additionalProperties") is False
        if body.kind != "raw" and fields and (has_fixed or not shape.may_be_other):
            self._add_fields(body, shape, fields)
        elif body.kind == "raw" or fields or not is_closed:  # Stripe's GETs have an empty form.
            self._add_whole_body(body)

    def _add_whole_body(self, body: Body) -> None:
        schema = self._schemas.convert(body.schema)
        if body.kind == "raw":
            is_text = re.search(r"^text/|xml|yaml|json", body.media_type)
            about = f"{schema.get('description', '')} It is sent as {body.media_type}."
            schema = {"type": "string"} if is_text else _TEXT_OR_FILE
            schema = schema | {"description": as_prose(about, MAX_DESCRIPTION)}
        self._offers.append(_Offer(Field("body", "whole_body"), schema, body.is_required))

    def _add_fields(self, body: Body, shape: Shape, fields: dict[str, list[Any]]) -> None:
        self._shape = shape
        required = set(shape.always_required())
        for name, options in fields.items():
            if options and all(map(self._schemas.is_read_only, options)):
                continue
            has_file = body.kind == "multipart" and any(is_file(self._schemas, o) for o in options)
            field = self._body_field(body, name, has_file)
            if self._is_for_model(field, may_be_credential=body.kind != "json"):
                schema = self._file_schema(options[0]) if has_file else self._any_of(options)
                self._offers.append(_Offer(field, schema, body.is_required and name in required))
        if shape.extra is not None:
            self.signature.takes_extra = True
            self.schema["additionalProperties"] = self._schemas.convert(shape.extra) or True

    def _body_field(self, body: Body, name: str, has_file: bool) -> Field:
        encoding = as_dict(body.encoding.get(name))
        if self._document.is_swagger or encoding.keys() & {"style", "explode", "allowReserved"}:
            style, explode = style_of(self._document, encoding, "body")
            allow_reserved = encoding.get("allowReserved") is True
            return Field(name, "body", style, explode, allow_reserved, is_file=has_file)
        declared = str(encoding.get("contentType", "")).partition(",")[0].strip()
        media_type = declared if is_media_type(declared) else ""
        return Field(name, "body", "content", media_type=media_type, is_file=has_file)

    def _any_of(self, options: list[Any]) -> Schema:
        distinct = {repr(schema): schema for schema in map(self._schemas.convert, options)}
        if len(distinct) > 1:
            return {"anyOf": list(distinct.values())}
        return next(iter(distinct.values()), {})

    def _file_schema(self, written: Any) -> Schema:
        resolved = self._document.resolve_or_empty(written)
        branches = [resolved, *self._schemas.convert(resolved).get("anyOf", ())]
        is_list = any(branch.get("type") == "array" for branch in branches)
        schema: Schema = {"type": "array", "items": _TEXT_OR_FILE} if is_list else _TEXT_OR_FILE
        about = as_prose(resolved.get("description"), MAX_DESCRIPTION)
        return schema | {"description": about} if about else schema

    def _name_arguments(self) -> None:
        """Give each argument its field's name. Where names clash, parameters keep theirs."""
        signature = self.signature
        names: dict[int, str] = {}
        taken: set[str] = set()
        # A name that is legal as it is goes first, so that `ids[]` cannot take the name of `ids`.
        for index, offer in sorted(enumerate(self._offers), key=lambda o: _is_renamed(o[1].field)):
            names[index] = _free_name(offer.field.name, offer.field.location, taken)
        for index, offer in enumerate(self._offers):
            signature.arguments[names[index]] = offer.field
            self.schema["properties"][names[index]] = marking_password(names[index], offer.schema)
            if offer.is_required:
                self.schema.setdefault("required", []).append(names[index])
        signature.selection = _free_name("response_fields", "only", taken)
        self.schema["properties"][signature.selection] = _SELECTION

    def _add_rules(self, body: Body, shape: Shape) -> None:
        fields = self.signature.arguments.items()
        arguments = {field.name: name for name, field in fields if field.location == "body"}
        required = [arguments[name] for name in shape.always_required() if name in arguments]
        self.rules = shape.choice_rules(self._schemas, arguments)
        for choice in shape.choices[:3]:
            groups = [[arguments[n] for n in b.all_fields() if n in arguments] for b in choice]
            if len(listed := dict.fromkeys(f"({', '.join(group)})" for group in groups)) > 1:
                self.notes.append(f"Give the fields of one of these: {' or '.join(listed)}.")
        if required and not body.is_required:
            self.rules.append({"required": required})
            self.notes.insert(0, f"Its body needs: {', '.join(required)}.")
        if self.rules and not body.is_required:
            is_left_out: Schema = {"properties": {name: {"not": {}} for name in arguments.values()}}
            self.rules = [{"if": is_left_out, "else": {"allOf": self.rules}}]


def _is_renamed(field: Field) -> bool:
    return legal_name(field.name, _LONGEST_NAME) != field.name


def _free_name(written: str, location: str, taken: set[str]) -> str:
    name = stem = legal_name(written, _LONGEST_NAME) or "value"
    number = 0
    while name in taken:
        number += 1
        prefixed = f"{location.replace('whole_body', 'request')}_{stem}"[:_LONGEST_NAME]
        name = prefixed if number == 1 else f"{prefixed}_{number}"
    taken.add(name)
    return name

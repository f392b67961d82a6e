"""The fields of an object body, gathered through `$ref`, `allOf`, `oneOf` and `anyOf`."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from ciel_openapi._reading.document import as_dict, as_list
from ciel_openapi._reading.limits import DocumentError
from ciel_openapi._reading.schemas import Schema, Schemas, names_in

_MOST_PARTS = 5000


@attrs.define
class Shape:
    """What an object must hold. It must also fit one shape out of each list in `choices`.

    Attributes:
        fields: The schemas, as written, that each field must fit.
        extra: The schema of other fields, if the description invites any.
        may_be_other: The value may also be something that is not an object with known fields.
    """

    fields: dict[str, list[Any]] = attrs.Factory(dict)
    required: list[str] = attrs.Factory(list)
    choices: list[list["Shape"]] = attrs.Factory(list)
    extra: Any = None
    may_be_other: bool = False

    def with_branches(self) -> Iterator["Shape"]:
        yield self
        for choice in self.choices:
            for branch in choice:
                yield from branch.with_branches()

    def all_fields(self) -> dict[str, list[Any]]:
        """Return each field with the schemas, as written, of which it must fit at least one."""
        found: dict[str, list[Any]] = {}
        for shape in self.with_branches():
            for name, parts in shape.fields.items():
                if shape is self or name not in self.fields:
                    found.setdefault(name, []).append(_all_of(parts))
            for name in shape.required:
                found.setdefault(name, [])
        return found

    def always_required(self) -> list[str]:
        names = list(self.required)
        for choice in self.choices:
            first, *others = [branch.always_required() for branch in choice]
            names += [name for name in first if all(name in other for other in others)]
        return list(dict.fromkeys(names))

    def choice_rules(self, schemas: Schemas, arguments: Mapping[str, str]) -> list[Schema]:
        """Return the choices as schemas for the arguments that stand for the fields."""
        return [
            {"anyOf": [branch._rule(schemas, arguments) for branch in choice]}
            for choice in self.choices
        ]

    def _rule(self, schemas: Schemas, arguments: Mapping[str, str]) -> Schema:
        properties = {
            arguments[name]: schemas.convert(_all_of(parts))
            for name, parts in self.fields.items()
            if name in arguments and not is_file(schemas, _all_of(parts))
        }
        required = [arguments[name] for name in dict.fromkeys(self.required) if name in arguments]
        rule = {"properties": properties, "required": required}
        return rule | {"allOf": self.choice_rules(schemas, arguments)} if self.choices else rule


def shape_of(schemas: Schemas, written: Schema) -> Shape:
    shape = Shape()
    _Gatherer(schemas).add(shape, written, ())
    return shape


def is_file(schemas: Schemas, written: Any, depth: int = 3) -> bool:
    """Tell whether a schema stands for the bytes of a file, or for a list of files."""
    schema = schemas.document.resolve_or_empty(written)
    if schema.get("type") == "file" or schema.get("format") == "binary":
        return True
    if "contentMediaType" in schema and "contentEncoding" not in schema:
        return "json" not in str(schema["contentMediaType"])
    inner = [part for key in ("allOf", "anyOf", "oneOf") for part in as_list(schema.get(key))[:4]]
    inner += [schema["items"]] if "items" in schema else []
    return depth > 0 and any(is_file(schemas, part, depth - 1) for part in inner)


class _Gatherer:
    def __init__(self, schemas: Schemas) -> None:
        self._document = schemas.document
        self._parts = 0

    def add(self, shape: Shape, written: Any, chain: tuple[str, ...]) -> None:
        """Add one schema to a shape. `chain` has the `$ref`s that led to it."""
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise DocumentError(f"its body combines more than {_MOST_PARTS:,} schemas.")
        schema = as_dict(written)
        if isinstance(reference := schema.get("$ref"), str) and reference not in chain:
            self.add(shape, self._document.target(reference), (*chain, reference))
        for name, inner in as_dict(schema.get("properties")).items():
            shape.fields.setdefault(name, []).append(inner)
        shape.required += names_in(schema.get("required"))
        kind = schema.get("type", "object")
        shape.may_be_other |= "object" not in (kind if isinstance(kind, list) else [kind])
        for part in as_list(schema.get("allOf")):
            self.add(shape, part, chain)
        for key in ("oneOf", "anyOf"):
            self._add_choice(shape, as_list(schema.get(key)), chain)
        has_subtypes = "discriminator" in schema and not schema.keys() & {"oneOf", "anyOf"}
        if (extra := schema.get("additionalProperties")) is True or isinstance(extra, dict):
            shape.extra = as_dict(extra)
        elif has_subtypes or schema.get("patternProperties"):
            shape.extra = {}

    def _add_choice(self, shape: Shape, written: list[Any], chain: tuple[str, ...]) -> None:
        branches = [each for each in map(as_dict, written) if each.get("type") != "null"]
        # A subtype may include a parent that lists all subtypes. The choice is then made.
        if not branches or any(branch.get("$ref") in chain for branch in branches):
            return
        if len(branches) == 1:
            self.add(shape, branches[0], chain)
            return
        choice = [Shape() for _ in branches]
        for branch, schema in zip(choice, branches, strict=True):
            self.add(branch, schema, chain)
            shape.may_be_other |= branch.may_be_other
            if shape.extra is None and branch.extra is not None:
                shape.extra = {}
        shape.choices.append([branch for branch in choice if not branch.may_be_other] or choice)


def _all_of(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else {"allOf": parts}

"""What a model is told about a tool."""

import attrs

from ciel._values.errors import DefinitionError
from ciel._values.markers import public
from ciel._values.names import wire_name
from ciel._values.schema import Schema, object_schema


@public("ciel.runtime")
@attrs.frozen
class ToolSpec:
    """A tool's name, its description and the JSON Schema of its arguments.

    `parameters` may be bare properties, and may use the type names `dict`, `list`, `tuple`, `str`,
    `int`, `float`, `bool` and `any`. A `$ref` is never fetched.
    """

    name: str = attrs.field()
    description: str = ""
    parameters: Schema = attrs.field(default=None, converter=object_schema)

    @name.validator
    def _check_name(self, _: object, name: object) -> None:
        if not isinstance(name, str) or not name.strip():
            raise DefinitionError(f"A tool's name is non-empty text, not {name!r}.")

    @property
    def wire_name(self) -> str:
        """The name in a form that every vendor accepts. Calls may use either name."""
        return wire_name(self.name)

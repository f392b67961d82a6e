"""How a tool's Python callable is checked and called, and the low-level kind of callable."""

from __future__ import annotations

import abc
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from datetime import datetime, time
from typing import Any

from pydantic_core import to_json

from ciel._tools import problems
from ciel._tools.hints import signature_of
from ciel._tools.injection import Injection, asks_for_context, connections_in, injections_of
from ciel._tools.repair import Repairer
from ciel._values.arguments import InvalidArguments
from ciel._values.connections import Connection
from ciel._values.context import Context
from ciel._values.errors import DefinitionError
from ciel._values.schema import Schema, has_passwords, without_passwords
from ciel._values.spec import ToolSpec

Arguments = dict[str, Any]

_LARGEST_FULLY_EXPLAINED = 20_000
# These keywords can declare properties too, and then the schema alone decides.
_OPEN_ENDED = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


class Binding(abc.ABC):
    """What the pipeline needs of a callable.

    Attributes:
        injections: The parameters that the host fills.
        takes_context: The callable gets a `Context`, and so may call other tools.
        needs_context: `call` or the injections need a `Context`. If not, none is built.
        inner_tool_names: If the callable is a sub-agent, its tools, which a policy may name.
    """

    injections: dict[str, Injection]
    takes_context: bool
    needs_context: bool
    inner_tool_names: frozenset[str] = frozenset()

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.is_async = is_async(function)

    @functools.cached_property
    def connections(self) -> list[Connection]:
        return connections_in(self.injections)

    @abc.abstractmethod
    def validate(self, sent: Arguments) -> tuple[Arguments, Arguments]:
        """The arguments as sent, repaired if need be, and as the callable takes them."""

    @abc.abstractmethod
    def call(self, arguments: Arguments, injected: Arguments, context: Context | None) -> Any:
        """Call the callable. What it returns may still have to be awaited."""

    def to_digest(self, sent: Arguments) -> Arguments:
        """Return validated arguments in the form that `Call.digest` hashes."""
        return sent

    def without_secrets(self, arguments: Arguments) -> Arguments:
        """Hide the secrets among validated arguments. A `SecretStr` hides itself."""
        return arguments

    @property
    def output_schema(self) -> Schema | None:
        return None


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


class SchemaBinding(Binding):
    """`callable_(arguments, *, tool_call_id, tenant_id, context)`, held to a JSON Schema."""

    needs_context = True

    def __init__(
        self,
        spec: ToolSpec,
        function: Callable[..., Any],
        *,
        check_formats: bool = False,
        full_schema: Callable[[], Schema] | None = None,
    ) -> None:
        super().__init__(function)
        self._name, self._full_schema = spec.name, full_schema
        if full_schema is None:
            self._compiled = _CompiledSchema(spec, True) if check_formats else _compile_once(spec)
        try:
            signature = signature_of(function)
        except ValueError:  # Some built-in callables have no signature.
            self.injections, self._wants, self.takes_context = {}, set(), False
            return
        parameters = signature.parameters
        self.injections = injections_of(function, only=False)
        self._wants = {"tool_call_id", "tenant_id", "context"} & parameters.keys()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            self._wants |= {"tool_call_id", "tenant_id"}
        self.takes_context = "context" in self._wants or asks_for_context(self.injections)
        try:
            signature.bind({}, **dict.fromkeys([*self._wants, *self.injections]))
        except TypeError as error:
            raise DefinitionError(
                f"callable_ of the tool {spec.name!r} must take the arguments as one dict "
                f"({error}). For named parameters, use @ciel.tool."
            ) from None

    @functools.cached_property
    def _compiled(self) -> _CompiledSchema:
        """A full schema may be large, so it is compiled only when its tool is first called."""
        assert self._full_schema
        return _compile_once(ToolSpec(self._name, "", self._full_schema()))

    @property
    def _schema(self) -> Schema:
        return self._compiled.schema

    def validate(self, sent: Arguments) -> tuple[Arguments, Arguments]:
        _ = self._compiled  # A broken schema is no fault of the arguments.
        try:
            if not self._is_valid(sent):
                sent = self._compiled.repairer.repair(sent)
                if not self._is_valid(sent):
                    self._compiled.repairer.refuse_false_numbers(sent)
                    raise problems.refusal(self._problems(sent), self._schema)
        except InvalidArguments:
            raise
        except ValueError as error:
            raise InvalidArguments(f"The arguments are not JSON values: {error}") from None
        return sent, sent

    def call(self, arguments: Arguments, injected: Arguments, context: Context | None) -> Any:
        assert context
        offered = {
            "tool_call_id": context.tool_call_id,
            "tenant_id": context.tenant_id,
            "context": context,
        }
        return self.function(arguments, **{name: offered[name] for name in self._wants} | injected)

    def without_secrets(self, arguments: Arguments) -> Arguments:
        is_compiled = "_compiled" in vars(self)  # If it is not, no call has been validated.
        if is_compiled and self._compiled.has_passwords:
            return dict(without_passwords(arguments, self._schema))
        return arguments

    def _is_valid(self, sent: Arguments) -> bool:
        return not self._unknown(sent) and bool(self._compiled.validator.is_valid(sent))

    def _unknown(self, sent: Arguments) -> list[str]:
        if not self._compiled.is_closed:
            return []
        declared, required = self._schema["properties"], self._schema.get("required", ())
        return [name for name in sent if name not in declared and name not in required]

    def _problems(self, sent: Arguments) -> Iterator[problems.Problem]:
        for name in self._unknown(sent):
            yield problems.unknown([name], self._schema)
        for error in self._errors(sent):
            path = error.instance_path
            if error.kind.name == "required":
                yield problems.missing([*path, error.kind.property])
            elif error.kind.name == "additionalProperties" and not path:
                yield from (problems.unknown([n], self._schema) for n in error.kind.unexpected)
            else:
                is_whole = not path and self._compiled.has_passwords
                got = self.without_secrets(sent) if is_whole else error.instance
                yield problems.wrong(path, got, error.message)

    def _errors(self, sent: Arguments) -> list[Any]:
        """Large arguments may hold a million errors, so only their first one is looked for."""
        validator = self._compiled.validator
        if len(to_json(sent, fallback=str)) <= _LARGEST_FULLY_EXPLAINED:
            return list(validator.iter_errors(sent))
        try:
            validator.validate(sent)
        except ValueError as error:
            if not hasattr(error, "instance_path"):
                raise
            return [error]
        return []


class _CompiledSchema:
    def __init__(self, spec: ToolSpec, check_formats: bool = False) -> None:
        self.schema = spec.parameters
        self.is_closed = "properties" in self.schema and not _OPEN_ENDED & self.schema.keys()
        self.has_passwords = has_passwords(spec.parameters)
        self.validator = _compile(spec, check_formats, hides_values=self.has_passwords)
        self.repairer = Repairer(spec.parameters)


_compiled_schemas: weakref.WeakValueDictionary[str, _CompiledSchema] = weakref.WeakValueDictionary()


def _compile_once(spec: ToolSpec) -> _CompiledSchema:
    """Tenants that discover the same tools share their compiled schemas."""
    key = repr(spec.parameters)
    return _compiled_schemas.get(key) or _compiled_schemas.setdefault(key, _CompiledSchema(spec))


def _is_iso(kind: type[datetime | time], text: str) -> bool:
    try:
        kind.fromisoformat(text)
    except ValueError:
        return False
    return True


def _compile(spec: ToolSpec, check_formats: bool, *, hides_values: bool) -> Any:
    import jsonschema_rs

    def never_fetch(uri: str) -> Any:
        raise LookupError("a $ref is never fetched; copy its target into $defs")

    try:
        if spec.parameters["type"] != "object":
            raise ValueError("its type must be 'object'")
        options: dict[str, Any] = {}
        if check_formats:  # JSON Schema demands a time zone, and pydantic does not.
            kinds = {"date-time": datetime, "time": time}
            formats = {name: functools.partial(_is_iso, kind) for name, kind in kinds.items()}
            options = {"validate_formats": True, "formats": formats}
        if hides_values:  # The validator's messages would otherwise quote the value.
            options["mask"] = "The value"
        return jsonschema_rs.validator_for(spec.parameters, retriever=never_fetch, **options)
    except Exception as error:
        raise DefinitionError(
            f"The parameters of the tool {spec.name!r} are not a usable JSON Schema: {error}"
        ) from None

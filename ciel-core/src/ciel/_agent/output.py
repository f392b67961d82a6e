"""Typed answers: the schema that a model is given, and reading its answer into the type."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from pydantic_core import to_json

from ciel._agent.loop import INVALID_OUTPUT
from ciel._aio.cache import Cache
from ciel._tools.binding import SchemaBinding
from ciel._tools.tool import Tool
from ciel._tools.validator import Validator
from ciel._values.arguments import InvalidArguments, decode, preview, read_arguments
from ciel._values.chat import ChatMessage
from ciel._values.errors import CielError, DefinitionError
from ciel._values.provider import ChatChoice, ChatRequest, ChatResponse
from ciel._values.schema import Schema
from ciel._values.spec import ToolSpec

OUTPUT_TOOL = "final_answer"

_KEY = "result"
_LONGEST_QUOTED_SCHEMA = 4000
_DESCRIPTION = "Give your final answer. Call it once, by itself, when all other work is done."
_USE_THE_TOOL = f"Give your final answer by calling {OUTPUT_TOOL}, and not as text."
_NOT_ALONE = "This answer was not taken. Give it again, by itself, after the other calls' results."
_FENCED = re.compile(r"```\w*\n(.*?)```", re.DOTALL)

Validate = Callable[[dict[str, Any]], tuple[dict[str, Any], dict[str, Any]]]

_by_type: Cache[Any, OutputFormat] = Cache(1024)
_by_stored: Cache[str, OutputFormat] = Cache(1024)


@attrs.frozen(eq=False)
class OutputFormat:
    """The form of a run's answer.

    Attributes:
        stored: What a run keeps of it, so that any process can check the answer.
        tool: The tool through which a model answers. Plain text needs none.
    """

    stored: Mapping[str, Any]
    tool: Tool | None = None
    _validate: Validate | None = None

    def check_reply(self, reply: ChatResponse, report: Callable[[Exception], str]) -> ChatResponse:
        """Return a final reply as the JSON text of its answer, or marked as invalid."""
        said, reason = reply.choice.message, reply.choice.finish_reason
        answers = [call for call in said.tool_calls if call.name == OUTPUT_TOOL]
        if self.tool is None or reason not in ("stop", "tool_calls", None):
            return reply
        if len(answers) < len(said.tool_calls):
            calls = [
                attrs.evolve(c, fault=_NOT_ALONE) if c in answers else c for c in said.tool_calls
            ]
            return _with_message(reply, attrs.evolve(said, tool_calls=calls), reason)
        given = answers[0].arguments if answers else said.content
        try:
            if answers and answers[0].fault:
                raise InvalidArguments(answers[0].fault)
            text = _as_json(self._read(_value_in(given))[0])
        except Exception as error:
            why = str(error) if isinstance(error, InvalidArguments) else report(error)
            kept = ChatMessage("assistant", given if isinstance(given, str) else _as_json(given))
            kept = attrs.evolve(kept, extra={INVALID_OUTPUT: self._advice(why)})
            return _with_message(reply, kept, INVALID_OUTPUT)
        # What a vendor has signed belongs to the message as it came.
        is_unchanged = not answers and text == said.content
        return _with_message(
            reply, said if is_unchanged else ChatMessage("assistant", text), "stop"
        )

    def value_of(self, text: str) -> Any:
        """Return the instance that a finished run's text stands for."""
        if self.tool is None:
            return text
        try:
            return self._check(_value_in(text))[1]
        except InvalidArguments as error:
            raise CielError(
                f"The run's answer does not fit output=. Give the type to the run when it starts, "
                f"or to the agent of every process that runs it.\n{self._problems(str(error))}"
            ) from None

    def _read(self, value: Any) -> tuple[Any, Any]:
        """Models add or leave out the wrapper as they please, so both forms are tried."""
        if not (isinstance(value, dict) and list(value) == [_KEY]):
            return self._check(value)
        first, second = (value[_KEY], value) if self.stored["wrapped"] else (value, value[_KEY])
        try:
            return self._check(first)
        except InvalidArguments:
            with contextlib.suppress(InvalidArguments):
                return self._check(second)
            raise

    def _check(self, value: Any) -> tuple[Any, Any]:
        """Return an answer as repaired JSON data, and as an instance of its type."""
        assert self._validate
        sent, validated = self._validate(read_arguments({_KEY: value}))
        return sent[_KEY], validated[_KEY]

    def _problems(self, refusal: str) -> str:
        problems = refusal.removeprefix("The tool did not run, because of its arguments:\n")
        return problems if self.stored["wrapped"] else problems.replace(f"- {_KEY}.", "- ")

    def _advice(self, refusal: str) -> str:
        return (
            f"Your answer was not accepted:\n{self._problems(refusal)}\nGive the whole answer "
            f"again, by calling {OUTPUT_TOOL} if you have that tool, and otherwise as JSON with "
            f"this schema: {preview(self.stored['schema'], _LONGEST_QUOTED_SCHEMA)}"
        )


def format_of_type(kind: Any) -> OutputFormat:
    try:
        return _by_type.get(kind) or _by_type.put(kind, _compile(kind))
    except TypeError:  # Some hints cannot be hashed.
        return _compile(kind)


def format_of_stored(stored: Mapping[str, Any]) -> OutputFormat:
    """Return a stored run's format: with its type if this process has it, or else by its schema.

    A class is only looked up among the modules that are loaded. A stored name imports nothing.
    """
    if "schema" not in stored:
        return format_of_type(str)
    if known := _by_stored.get(_as_json(stored)):
        return known
    module, _, path = stored["type"].partition(":")
    kind: Any = sys.modules.get(module)
    for name in path.split("."):
        kind = getattr(kind, name, None)
    with contextlib.suppress(DefinitionError):
        if isinstance(kind, type) and (found := format_of_type(kind)).stored == stored:
            return found
    tool = _tool(stored["schema"])
    binding = SchemaBinding(tool.spec, tool.callable_, check_formats=True)

    def validate_object(wrapped: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        sent = binding.validate(read_arguments(wrapped[_KEY]))[0]
        return {_KEY: sent}, {_KEY: sent}

    return OutputFormat(stored, tool, binding.validate if stored["wrapped"] else validate_object)


def with_output_tool(request: ChatRequest) -> ChatRequest:
    """Return a request for a provider that cannot hold the model to `request.output` itself."""
    assert request.output
    output, messages, text = request.output, request.messages, _USE_THE_TOOL
    if messages and messages[0].role == "system":
        messages, text = messages[1:], f"{messages[0].content}\n\n{text}"
    messages = (ChatMessage("system", text), *messages)
    if request.options.get("tool_choice") == "none":  # It would forbid the answer's tool too.
        options = {key: value for key, value in request.options.items() if key != "tool_choice"}
        request = attrs.evolve(request, tools=(), search=None, options=options)
    tools = (*request.tools, output)
    return attrs.evolve(request, messages=messages, tools=tools, output=None)


def _compile(kind: Any) -> OutputFormat:
    if kind is str:
        return OutputFormat({"type": "builtins:str"})
    try:
        if isinstance(kind, str | Mapping | list):
            raise TypeError("it is a value, and no type")
        validator = Validator({_KEY: kind})
    except Exception as error:
        cause = str(error).splitlines()[0].partition(". Set `")[0].rstrip(".")
        raise DefinitionError(
            f"output= takes a type that pydantic can describe, such as a model, a dataclass or "
            f"list[int], and {kind!r:.100} has no JSON Schema: {cause}."
        ) from error
    schema = _unwrapped(validator.schema)
    name = f"{kind.__module__}:{kind.__qualname__}" if isinstance(kind, type) else ""
    described = {"type": name, "schema": schema or validator.schema, "wrapped": schema is None}
    stored = json.loads(text := _as_json(described))
    return _by_stored.put(text, OutputFormat(stored, _tool(stored["schema"]), validator.validate))


def _unwrapped(wrapper: Schema) -> Schema | None:
    """Return the answer's own schema if that is an object with named fields, as vendors demand."""
    schema, definitions = wrapper["properties"][_KEY], dict(wrapper.get("$defs", {}))
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        schema = definitions.get(name, {})
        if _as_json(reference) not in _as_json(definitions):  # The type is not recursive.
            definitions.pop(name, None)
    if schema.get("type") != "object" or "properties" not in schema:
        return None
    return {**schema, "$defs": definitions} if definitions else dict(schema)


def _tool(schema: Schema) -> Tool:
    """The tool never runs. It exists so that a call that is not alone can be told so."""
    return Tool(ToolSpec(OUTPUT_TOOL, _DESCRIPTION, schema), lambda arguments: None, read_only=True)


def _value_in(given: Any) -> Any:
    """Read JSON, also from a block amid prose. Other text may be the value, as an enum's is."""
    if not isinstance(given, str):
        return {} if given is None else given
    for text in (given, *_FENCED.findall(given)[-1:]):
        with contextlib.suppress(InvalidArguments):
            return decode(text)
    return given.strip()


def _as_json(value: Any) -> str:
    return to_json(value, fallback=str).decode()


def _with_message(reply: ChatResponse, message: ChatMessage, reason: str | None) -> ChatResponse:
    return attrs.evolve(reply, choice=ChatChoice(message, reason))

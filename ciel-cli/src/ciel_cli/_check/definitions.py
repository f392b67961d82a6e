"""Linting what a model is told: descriptions, schemas and their size."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import ciel
from ciel.providers import map_schema
from ciel.runtime import Tool, ToolSpec
from ciel_cli._check.finding import Finding

MOST_TOKENS_OF_A_TOOL = 1_000
MOST_TOKENS_OF_A_TOOLSET = 10_000

_CHARACTERS_PER_TOKEN = 4
_MOST_WARNINGS_OF_A_SERVER = 10
_is_portable_parameter = re.compile(r"[A-Za-z0-9_.-]{1,64}").fullmatch
_sounds_secret = re.compile(r"(^|_)(secret|password|passphrase|token|key)$").search


def check_toolset(toolset: ciel.Toolset | None, tools: Sequence[Tool]) -> Iterator[Finding]:
    """Lint a toolset and its tools. `toolset` is None for tools that have none."""
    subject = f"toolset {toolset.name}" if toolset else "tools"
    size = sum(_tokens(tool.spec) for tool in tools)
    message = f"{len(tools)} tool{'' if len(tools) == 1 else 's'}, about {size:,} tokens a request."
    if size > MOST_TOKENS_OF_A_TOOLSET:
        yield Finding("warning", subject, message, "Split the toolset, or shorten descriptions.")
    else:
        yield Finding("ok", subject, message)
    if toolset:
        yield from (Finding("warning", subject, *problem) for problem in _toolset_problems(toolset))
    findings = [finding for tool in tools for finding in _check_tool(tool.spec)]
    if toolset and toolset.discover and not toolset.isolated:
        findings = _shortened(findings, subject)
    yield from findings


def _shortened(findings: list[Finding], subject: str) -> list[Finding]:
    """Another party's API may earn hundreds of warnings, which would bury the errors."""
    warnings = [finding for finding in findings if finding.level == "warning"]
    if (more := len(warnings) - _MOST_WARNINGS_OF_A_SERVER) <= 0:
        return findings
    errors = [finding for finding in findings if finding.level != "warning"]
    message = f"Its discovered tools have {more:,} more warnings."
    rest = Finding("warning", subject, message, "Offer only the tools that you need.")
    return [*errors, *warnings[:_MOST_WARNINGS_OF_A_SERVER], rest]


def _toolset_problems(toolset: ciel.Toolset) -> Iterator[tuple[str, str]]:
    if not toolset.description.strip():
        yield "It has no description.", "Pass description= to ciel.Toolset."
    if not (toolset.tools or toolset.discover):
        yield "It has no tools.", "Import the module with its tools where the toolset is defined."
    for name, field in toolset.settings.model_fields.items() if toolset.settings else ():
        if _sounds_secret(name) and field.annotation in (str, str | None):
            yield (
                f"The setting {name} is plain text, so it is not masked in results.",
                "If it is a secret, make it a pydantic.SecretStr.",
            )


def _check_tool(spec: ToolSpec) -> Iterator[Finding]:
    import jsonschema_rs

    subject = f"tool {spec.name}"
    try:
        jsonschema_rs.meta.validate({k: v for k, v in spec.parameters.items() if k != "$schema"})
    except ValueError as error:
        reason = str(error).partition("\n")[0]
        message = f"Its parameters are not a valid JSON Schema (2020-12): {reason}."
        yield Finding("error", subject, message, "Correct that value, or use @ciel.tool.")
        return
    for problem in dict.fromkeys([*_wording_problems(spec), *_vendor_problems(spec)]):
        yield Finding("warning", subject, *problem)


def _wording_problems(spec: ToolSpec) -> Iterator[tuple[str, str]]:
    if not spec.description.strip():
        yield "It has no description.", "Say in a docstring what it does and when to use it."
    bare = [
        name
        for name, schema in spec.parameters.get("properties", {}).items()
        if not _is_described(schema, spec.parameters)
    ]
    if bare:
        yield (
            f"No description for: {', '.join(bare)}.",
            "Describe each under `Args:` in the docstring, or with Field(description=).",
        )
    if _tokens(spec) > MOST_TOKENS_OF_A_TOOL:
        yield (
            f"Its definition is about {_tokens(spec):,} tokens, in every request.",
            f"Keep it under {MOST_TOKENS_OF_A_TOOL:,}: shorten descriptions and long enums.",
        )


def _is_described(schema: Any, root: dict[str, Any]) -> bool:
    if not isinstance(schema, dict):
        return False
    target = root.get("$defs", {}).get(schema.get("$ref", "").removeprefix("#/$defs/"))
    return bool(schema.get("description")) or _is_described(target, {})


def _vendor_problems(spec: ToolSpec) -> Iterator[tuple[str, str]]:
    """Find what vendors reject. Ciel's providers rewrite most of it, but other hosts do not."""
    if spec.wire_name != spec.name:
        yield (
            f"Vendors reject its name, so models see {spec.wire_name}.",
            "Give it a name= of at most 64 ASCII letters, digits and _, starting with a letter.",
        )
    for name in spec.parameters.get("properties", {}):
        if not _is_portable_parameter(name):
            yield (
                f"Anthropic rejects the parameter name {name!r}.",
                "Rename it with at most 64 ASCII letters, digits and _.",
            )
    for keyword in sorted(spec.parameters.keys() & {"anyOf", "oneOf", "allOf", "not", "enum"}):
        yield (
            f"OpenAI rejects {keyword} at the top of a schema.",
            "Move it into a parameter, or make two tools.",
        )
    for node in _nodes(spec.parameters):
        if node.get("type") == "array" and "items" not in node:
            yield (
                "OpenAI rejects an array without `items`.",
                "Use list[T] or a model instead of a tuple, or add `items` to the schema.",
            )
        if not node.get("$ref", "#").startswith("#"):
            yield f"Nobody fetches the reference {node['$ref']}.", "Copy its schema into $defs."
        for name in node.get("required", ()) if "properties" in node else ():
            if name not in node["properties"]:
                yield (
                    f"Gemini rejects that {name!r} is required but not among the properties.",
                    "Declare it, or take it out of `required`.",
                )


def _nodes(schema: dict[str, Any]) -> list[dict[str, Any]]:
    nodes = []

    def collect(node: dict[str, Any]) -> dict[str, Any]:
        nodes.append(node)
        return node

    map_schema(schema, collect)
    return nodes


def _tokens(spec: ToolSpec) -> int:
    text = json.dumps([spec.name, spec.description, spec.parameters], default=str)
    return len(text) // _CHARACTERS_PER_TOKEN

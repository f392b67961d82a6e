"""Converting tools and results to MCP's messages."""

import base64
import hashlib
import logging
import weakref
from typing import Any

import jsonschema_rs
from mcp import types

import ciel
from ciel.providers import map_schema
from ciel.runtime import Tool
from ciel_bridges._results import pending_approvals, text_of

Schema = dict[str, Any]

_log = logging.getLogger("ciel")


class _OutputSchema:
    """A tool's output schema. MCP wants an object, so any other value goes under `result`."""

    def __init__(self, schema: Schema) -> None:
        schema = dict(schema)
        shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
        if "$ref" in schema and shared:  # A recursive model is only a reference to itself.
            schema = shared["$defs"].get(schema["$ref"].rpartition("/")[2], schema)
        self._is_wrapped = schema.get("type") != "object"
        if self._is_wrapped:
            schema = {"type": "object", "properties": {"result": schema}, "required": ["result"]}
        self.schema = schema | shared
        self.fits = jsonschema_rs.validator_for(self.schema, retriever=_never_fetch).is_valid

    def shaped(self, data: Any) -> Any:
        return {"result": data} if self._is_wrapped else data


def _never_fetch(uri: str) -> Any:
    raise LookupError(uri)


_outputs: weakref.WeakKeyDictionary[Tool, _OutputSchema | None] = weakref.WeakKeyDictionary()


def _output_of(tool: Tool) -> _OutputSchema | None:
    if tool not in _outputs:
        schema = tool.output_schema
        # Plain text is the content itself; as a structure too, it would be sent twice.
        is_structured = schema not in (None, {"type": "string"}, {"type": "null"})
        try:
            _outputs[tool] = _OutputSchema(schema) if schema and is_structured else None
        except ValueError:
            _outputs[tool] = None
    return _outputs[tool]


def tool_definition(tool: Tool) -> types.Tool:
    output = _output_of(tool)
    # A script or a sub-agent is safe to resume, but a new call of it repeats its writes.
    is_idempotent = tool.read_only or (tool.idempotent and not tool.only_calls_tools)
    return types.Tool(
        name=tool.spec.wire_name,
        # Half of an emoji cannot be sent, and would cost the client the whole list.
        description=(tool.spec.description or "").encode(errors="replace").decode(),
        input_schema=map_schema(tool.spec.parameters, _without_header_mirror),
        output_schema=output.schema if output else None,
        annotations=types.ToolAnnotations(
            read_only_hint=tool.read_only, idempotent_hint=is_idempotent
        ),
    )


def _without_header_mirror(schema: Schema) -> Schema:
    """Do not ask clients to copy arguments to headers, since only the body is read."""
    schema.pop("x-mcp-header", None)
    return schema


def call_result(result: ciel.ToolResult, tool: Tool | None) -> types.CallToolResult:
    """Convert a result. It sends the masked `text`, `data` and `media`, and never `output`."""
    text, kind, structured = text_of(result), result.error_kind, None
    if kind is None and tool and (output := _output_of(tool)):
        structured = output.shaped(result.data)
        if not output.fits(structured):  # A client would throw the whole result away.
            _log.warning("The result of %r does not fit its return hint.", tool.name)
            text = f"The tool ran, but its result does not fit its output schema:\n{text}"
            kind, structured = "failed", None
    elif kind is None and isinstance(result.data, dict) and not result.media:
        structured = result.data

    reply = types.CallToolResult(
        content=[types.TextContent(text=text), *map(_block, result.media)],
        is_error=kind is not None,
    )
    if structured is not None:
        reply.structured_content = structured
    if kind is not None:
        reply.meta = {"ciel/error_kind": kind}
        keys = ["sign_in_id", "connection"] if kind == "sign_in_pending" else ["approval_id"]
        for key in filter(result.metadata.get, keys):
            reply.meta[f"ciel/{key}"] = result.metadata[key]
        if approvals := pending_approvals(result):
            reply.meta["ciel/pending"] = approvals
    return reply


def busy_result() -> types.CallToolResult:
    text = "Error: The tool did not run: too many calls are in flight."
    reply = types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)
    reply.meta = {"ciel/error_kind": "busy"}
    return reply


def _block(media: ciel.Media) -> types.ContentBlock:
    data = base64.b64encode(media.data).decode()
    if media.mime_type.startswith("image/"):
        return types.ImageContent(data=data, mime_type=media.mime_type)
    if media.mime_type.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=media.mime_type)
    uri = f"urn:sha256:{hashlib.sha256(media.data).hexdigest()}"
    return types.EmbeddedResource(
        resource=types.BlobResourceContents(uri=uri, mime_type=media.mime_type, blob=data)
    )

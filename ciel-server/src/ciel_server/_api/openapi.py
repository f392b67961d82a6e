"""The OpenAPI description, made from the table of endpoints."""

import inspect
import re
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import pydantic

from ciel_server._api import shapes
from ciel_server._http.endpoints import Endpoint

_REFERENCE = "#/components/schemas/{model}"
_BEARER = {"type": "http", "scheme": "bearer", "description": "Or the host's own authentication."}


def describe(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    """Return the description, without `servers`."""
    types: dict[Any, None] = {shapes.Error: None}
    for endpoint in endpoints:
        used = [endpoint.body, endpoint.returns]
        types |= dict.fromkeys(each for each in used if each and not isinstance(each, str))
    found, definitions = pydantic.TypeAdapter.json_schemas(
        [(kind, "validation", pydantic.TypeAdapter(kind)) for kind in types],
        ref_template=_REFERENCE,
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = _operation(endpoint, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Ciel", "version": metadata.version("ciel-server")},
        "security": [{"bearer": []}],
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": {"bearer": _BEARER}},
    }


def _operation(endpoint: Endpoint, schemas: dict[Any, Any]) -> dict[str, Any]:
    success: dict[str, Any] = {"description": "Success."}
    if isinstance(endpoint.returns, str):
        success["content"] = {endpoint.returns: {}}
    elif endpoint.returns:
        success |= _json(schemas[endpoint.returns])
    operation: dict[str, Any] = {
        "operationId": endpoint.handler.__name__,
        "summary": inspect.getdoc(endpoint.handler),
        "parameters": _parameters(endpoint),
        "responses": {
            str(endpoint.status): success,
            "default": {"description": "A refusal or an error.", **_json(schemas[shapes.Error])},
        },
    }
    if endpoint.body:
        operation["requestBody"] = {"required": True, **_json(schemas[endpoint.body])}
    if endpoint.is_open:
        operation["security"] = []
    return operation


def _parameters(endpoint: Endpoint) -> list[dict[str, Any]]:
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", endpoint.path)
    ]
    fields = endpoint.query.model_json_schema()["properties"] if endpoint.query else {}
    in_query = [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    return [*in_path, *in_query]


def _json(schema: Any) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}

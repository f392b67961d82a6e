"""Small descriptions, and a server that records what it gets."""

import json

from support_toolsets import Site

FORM = "application/x-www-form-urlencoded"
TEXT = {"type": "string"}


class _Routes(dict):
    def get(self, path, _):
        return super().get(path.partition("?")[0], (200, {}, b"{}"))


class Api(Site):
    """It takes more methods than a `Site`, and answers 200 where it has no route."""

    def __init__(self):
        super().__init__()
        base = self.RequestHandlerClass
        methods = dict.fromkeys(["do_PATCH", "do_QUERY", "do_COPY"], base.answer)
        self.RequestHandlerClass = type("Handler", (base,), methods)
        self.routes = _Routes()

    def add_json(self, path, value, **options):
        return self.add(path, json.dumps(value).encode(), "application/json", **options)

    @property
    def last(self):
        return self.requests[-1]


def document(paths, *, version="3.1.0", schemas=None, **components):
    components = {"schemas": schemas or {}, **components}
    return {"openapi": version, "paths": paths, "components": components}


def one(path="/x", method="get", *, schemas=None, security=None, **operation):
    """A description whose only operation is named `op`."""
    paths = {path: {method: {"operationId": "op", **operation}}}
    return document(paths, schemas=schemas, securitySchemes=security or {})


def parameter(name, location="query", schema=None, **more):
    return {"name": name, "in": location, "schema": schema or {}, **more}


def body(schema, media_type="application/json", *, required=True, **more):
    return {"required": required, "content": {media_type: {"schema": schema, **more}}}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def tools_of(caller):
    return {tool.name: tool for tool in caller.toolbox.tools(tenant_id=caller.tenant_id)}


def arguments_of(caller, name="op"):
    return set(tools_of(caller)[name].spec.parameters["properties"]) - {"response_fields"}


def fault_of(caller):
    return " ".join(caller.toolbox.faults(tenant_id=caller.tenant_id).values())


def is_refused(caller, name="op", /, **arguments):
    result = caller.toolbox.call(name, arguments, tenant_id=caller.tenant_id)
    assert result.error_kind in (None, "invalid_arguments"), result.error
    return result.error_kind is not None

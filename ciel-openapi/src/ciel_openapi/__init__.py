"""Any REST API with an OpenAPI description as a Ciel toolset."""

from ciel_openapi._toolset import openapi_toolset

__all__ = ["openapi_toolset"]

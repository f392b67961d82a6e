"""Any REST API with an OpenAPI description as a Ciel toolset."""

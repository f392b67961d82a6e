"""Ciel tools over MCP and inside other frameworks."""

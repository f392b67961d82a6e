"""From a Python function to a tool: signatures, schemas and validation."""

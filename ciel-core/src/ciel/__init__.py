"""Plain Python functions as tools for LLM agents, run safely for many tenants."""

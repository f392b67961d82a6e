"""An MCP server as a toolset."""

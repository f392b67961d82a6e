"""FastMCP serves tools, and has no agent loop."""

from fastmcp import FastMCP
from fastmcp.tools import Tool
from workload import ARGUMENTS

START = "from fastmcp import FastMCP; FastMCP('server').tool(place_order)"


def to_tool(function):
    return Tool.from_function(function)


def caller(function):
    server = FastMCP("server", tools=[to_tool(function)])
    return lambda: server.call_tool("place_order", ARGUMENTS)

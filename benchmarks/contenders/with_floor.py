"""No framework: pydantic and asyncio alone."""

import asyncio
import inspect

from pydantic import create_model
from workload import ARGUMENTS_JSON

START = """
from pydantic import create_model
hints = {name: hint for name, hint in place_order.__annotations__.items() if name != "return"}
create_model("Arguments", **hints).model_json_schema()
"""


def to_tool(function):
    hints = {name: hint for name, hint in function.__annotations__.items() if name != "return"}
    model = create_model("Arguments", **hints)
    model.model_json_schema()
    return model


def caller(function):
    model, is_async = to_tool(function), inspect.iscoroutinefunction(function)

    async def call():
        arguments = vars(model.model_validate_json(ARGUMENTS_JSON))
        await (function(**arguments) if is_async else asyncio.to_thread(function, **arguments))

    return call

"""pydantic-ai has no public way to make one validated call outside a run."""

from pydantic_ai import Agent, ModelResponse, TextPart, Tool, ToolCallPart, UsageLimits
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage
from workload import ARGUMENTS_JSON, script

START = "from pydantic_ai import Tool; Tool(place_order).tool_def"


def to_tool(function):
    return Tool(function)


def runner(functions, calls):
    ids = script(calls)

    async def model(messages, info):
        id = next(ids)
        part = ToolCallPart("place_order", ARGUMENTS_JSON, id) if id else TextPart("Done.")
        # With usage given, the test model does not spend time estimating it.
        return ModelResponse([part], usage=RequestUsage(input_tokens=1))

    agent = Agent(FunctionModel(model), tools=list(map(to_tool, functions)))
    return lambda prompt: agent.run(prompt, usage_limits=UsageLimits(request_limit=None))

from agents import Agent, Model, ModelResponse, Runner, Usage, function_tool, set_trace_processors
from agents.tool_context import ToolContext
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)
from workload import ARGUMENTS_JSON, script

START = "from agents import function_tool; function_tool(place_order).params_json_schema"

set_trace_processors([])  # By default it uploads traces.


def to_tool(function):
    return function_tool(function)


def caller(function):
    """The bare tool: it has no dispatch and no deadline."""
    tool = to_tool(function)
    context = ToolContext(
        None, tool_name=tool.name, tool_call_id="1", tool_arguments=ARGUMENTS_JSON
    )
    return lambda: tool.on_invoke_tool(context, ARGUMENTS_JSON)


def runner(functions, calls):
    ids = script(calls)

    class Scripted(Model):
        async def get_response(self, *args, **kwargs):
            if id := next(ids):
                item = ResponseFunctionToolCall(
                    type="function_call", call_id=id, name="place_order", arguments=ARGUMENTS_JSON
                )
            else:
                text = ResponseOutputText(type="output_text", text="Done.", annotations=[])
                item = ResponseOutputMessage(
                    type="message", id="m", role="assistant", status="completed", content=[text]
                )
            return ModelResponse(output=[item], usage=Usage(), response_id=None)

        def stream_response(self, *args, **kwargs):
            raise NotImplementedError

    agent = Agent(name="agent", model=Scripted(), tools=list(map(to_tool, functions)))
    return lambda prompt: Runner.run(agent, prompt, max_turns=calls + 1)

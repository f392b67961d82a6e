from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from workload import ARGUMENTS, script

START = "from langchain.tools import tool; tool(place_order).tool_call_schema.model_json_schema()"


def to_tool(function):
    made = tool(function)
    made.tool_call_schema.model_json_schema()
    return made


def caller(function):
    made = to_tool(function)
    return lambda: made.ainvoke(ARGUMENTS)


def runner(functions, calls):
    ids = script(calls)

    class Scripted(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, tools, **kwargs):
            """A real model would convert every schema here, in every turn."""
            return self

        def _generate(self, messages, stop=None, run_manager=None, **kwargs):
            id = next(ids)
            made = [{"id": id, "name": "place_order", "args": ARGUMENTS}] if id else []
            message = AIMessage("" if id else "Done.", tool_calls=made)
            return ChatResult(generations=[ChatGeneration(message=message)])

        async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
            return self._generate(messages)

    agent = create_agent(Scripted(), list(map(tool, functions)))
    limit = {"recursion_limit": 2 * calls + 10}
    return lambda prompt: agent.ainvoke({"messages": [("user", prompt)]}, limit)

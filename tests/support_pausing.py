"""An agent of each framework with `pause=True`, behind one interface.

A prompt is the JSON of the calls that the model makes, with the ids c0, c1, … in every reply. The
model then answers with the JSON of what it has read. Each step saves its state, and a resume starts
from a copy, as it would in another process. A resume approves each call, unless it rejects them all
or `only` one.
"""

import asyncio
import json
import pickle
import uuid
from typing import Any, NamedTuple

import ciel_bridges
from support_bridges import need


class Step(NamedTuple):
    saved: Any
    pending: list | None  # None once the run has ended.
    read: list | None = None


def _pending(pauses):
    return [call for pause in pauses for call in pause["pending"]]


def _options(attribute, session_id):
    return {
        "tenant_id": lambda run: getattr(run, attribute)["tenant"],
        "user": lambda run: getattr(run, attribute)["user"],
        "session_id": session_id,
        "pause": True,
    }


ANA = {"tenant": "acme", "user": "ana"}


class PydanticAI:
    def __init__(self, toolbox, session_id=None):
        need("pydantic_ai")
        from pydantic_ai import Agent, DeferredToolRequests
        from pydantic_ai.models.function import FunctionModel

        tools = ciel_bridges.for_pydantic_ai(toolbox, **_options("deps", session_id))
        self.agent = Agent(
            FunctionModel(self._respond), toolsets=[tools], output_type=[str, DeferredToolRequests]
        )

    @staticmethod
    def _respond(messages, info):
        from pydantic_ai import ModelResponse, TextPart, ToolCallPart

        parts = messages[-1].parts
        if parts[0].part_kind == "user-prompt":
            calls = enumerate(json.loads(parts[0].content))
            return ModelResponse([ToolCallPart(*call, f"c{n}") for n, call in calls])
        # Pydantic AI adds a part of its own when the tools have changed.
        results = {p.tool_call_id: p.content for p in parts if p.part_kind != "user-prompt"}
        return ModelResponse([TextPart(json.dumps([results[id] for id in sorted(results)]))])

    def start(self, *calls, caller=ANA, after=None):
        history = after.saved[0] if after else "[]"
        return self.run(history, json.dumps(calls), deps=caller)

    def resume(self, step, *, reject=None, only=None, caller=ANA):
        from pydantic_ai import DeferredToolResults, ToolDenied

        history, ids = step.saved
        answers = {id: ToolDenied(reject) if reject and only in (None, id) else True for id in ids}
        results = DeferredToolResults(approvals=answers)
        return self.run(history, None, deps=caller, deferred_tool_results=results)

    def run(self, history, prompt, **options):
        from pydantic_ai import ModelMessagesTypeAdapter

        messages = ModelMessagesTypeAdapter.validate_json(history)
        result = asyncio.run(self.agent.run(prompt, message_history=messages, **options))
        output, history = result.output, result.all_messages_json()
        if isinstance(output, str):
            return Step((history, []), None, json.loads(output))
        ids = [call.tool_call_id for call in output.approvals]
        return Step((history, ids), _pending(output.metadata.values()))


class OpenAIAgents:
    def __init__(self, toolbox, session_id=None):
        need("agents")
        from agents import Agent

        tools = ciel_bridges.for_openai_agents(toolbox, **_options("context", session_id))
        self.agent = Agent("desk", tools=tools)

    @staticmethod
    def _respond(request):
        from agents.testing import assistant_message, function_call

        if request.input[-1].get("role") == "user":
            calls = enumerate(json.loads(request.input[-1]["content"]))
            return [function_call(*call, call_id=f"c{n}") for n, call in calls]
        results = {item["call_id"]: item["output"] for item in request.input if "output" in item}
        return [assistant_message(json.dumps([results[id] for id in sorted(results)]))]

    def start(self, *calls, caller=ANA, after=None):
        prompt = [*(after.saved if after else []), {"role": "user", "content": json.dumps(calls)}]
        return asyncio.run(self._run(prompt, context=caller))

    def resume(self, step, *, reject=None, only=None, caller=ANA, **options):
        from agents import RunState

        async def resume():
            state = await RunState.from_string(self.agent, step.saved, context_override=caller)
            for item in state.get_interruptions():
                if reject and (not only or f'"tool_call_id": "{only}"' in item.arguments):
                    state.reject(item, rejection_message=reject)
                else:
                    state.approve(item, **options)
            return await self._run(state)

        return asyncio.run(resume())

    def config(self):
        from agents import RunConfig
        from agents.testing import ModelStep, ScriptedModel

        model = ScriptedModel([ModelStep.respond(self._respond)] * 2)
        return RunConfig(model=model, tracing_disabled=True)

    async def _run(self, input, **options):
        from agents import Runner

        result = await Runner.run(self.agent, input, run_config=self.config(), **options)
        if not result.interruptions:
            return Step(result.to_input_list(), None, json.loads(result.final_output))
        pauses = [json.loads(item.arguments) for item in result.interruptions]
        return Step(result.to_state().to_string(), _pending(pauses))


class LangChain:
    def __init__(self, toolbox, session_id=None):
        need("langchain")
        from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
        from langchain_core.runnables import RunnableLambda

        respond = RunnableLambda(self._respond)

        class Model(GenericFakeChatModel):
            def bind_tools(self, tools, **_):
                return respond

        self.model = Model(messages=iter([]))
        self.tools = ciel_bridges.for_langchain(toolbox, **_options("context", session_id))

    @staticmethod
    def _respond(messages):
        from langchain_core.messages import AIMessage

        if messages[-1].type == "human":
            calls = enumerate(json.loads(messages[-1].text))
            return AIMessage(
                "", tool_calls=[{"name": c[0], "args": c[1], "id": f"c{n}"} for n, c in calls]
            )
        results = {m.tool_call_id: m.content for m in messages if m.type == "tool"}
        return AIMessage(json.dumps([results[id] for id in sorted(results)]))

    def start(self, *calls, caller=ANA, after=None):
        saved = after.saved if after else (uuid.uuid4().hex, None, [])
        return self._run(saved, {"messages": json.dumps(calls)}, caller)

    def resume(self, step, *, reject=None, only=None, caller=ANA, answer=True):
        from langgraph.types import Command

        rejection = {"type": "reject", "message": reject}
        answers = {
            id: rejection if reject and only in (None, call_id) else answer
            for id, call_id in step.saved[2].items()
        }
        return self._run(step.saved, Command(resume=answers), caller)

    def _run(self, saved, input, caller):
        from langchain.agents import create_agent
        from langgraph.checkpoint.memory import InMemorySaver

        (thread, stored, _), saver = saved, InMemorySaver()
        if stored:
            saver.storage[thread], writes, blobs = pickle.loads(stored)
            saver.writes.update(writes)
            saver.blobs.update(blobs)
        agent = create_agent(self.model, middleware=[self.tools], checkpointer=saver)
        state = self._invoke(agent, input, {"configurable": {"thread_id": thread}}, context=caller)
        stored = pickle.dumps([saver.storage[thread], dict(saver.writes), dict(saver.blobs)])
        if pauses := state.get("__interrupt__"):
            ids = {pause.id: pause.value["tool_call_id"] for pause in pauses}
            return Step((thread, stored, ids), _pending(pause.value for pause in pauses))
        return Step((thread, stored, []), None, json.loads(state["messages"][-1].text))

    def _invoke(self, agent, *arguments, **options):
        return asyncio.run(agent.ainvoke(*arguments, **options))


class LangChainSync(LangChain):
    def _invoke(self, agent, *arguments, **options):
        return agent.invoke(*arguments, **options)


AGENTS = [PydanticAI, OpenAIAgents, LangChain, LangChainSync]

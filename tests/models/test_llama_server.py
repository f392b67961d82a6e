"""Tool round trips with a real model, on each API that llama.cpp's server speaks."""

import pytest

import ciel
from ciel.providers import AuthenticationError, ContextTooLongError
from support_llama import llama_server
from support_models import chat
from support_wires import CHAT, MESSAGES, RESPONSES

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

OPTIONS = {"temperature": 0, "max_tokens": 64}


@ciel.tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 23 degrees in {city}."


@pytest.fixture(scope="module")
def llama():
    with llama_server() as server:
        yield server


@pytest.fixture(params=[CHAT, RESPONSES, MESSAGES], ids=lambda wire: wire.prefix)
def wire(request):
    return request.param


async def test_a_tool_round_trip(wire, llama, streamed):
    provider = wire.provider(llama, api_key=llama.api_key)
    async with ciel.Agent(provider=provider, tools=[get_weather], options=OPTIONS) as agent:
        if streamed:
            events = [event async for event in agent.astream("What is the weather in Lima?")]
            response = events[-1].response
        else:
            response = await agent.arun("What is the weather in Lima?")
    assert [result.output for result in response.tool_results] == ["It is 23 degrees in Lima."]
    assert (response.status, "23" in response.text) == ("done", True)
    assert response.usage.input_tokens > response.usage.cached_tokens > 0
    assert response.usage.output_tokens > 0


async def test_a_wrong_key_and_a_long_prompt_are_told_apart(wire, llama):
    with pytest.raises(AuthenticationError):
        await wire.provider(llama, api_key="not-the-key").complete(chat())
    with pytest.raises(ContextTooLongError):
        await wire.provider(llama, api_key=llama.api_key).complete(chat("word " * 40_000))

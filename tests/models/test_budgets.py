"""What a budget needs of a provider: its model, whole usage, and replies under any limit."""

import pytest

from ciel.providers import ContextTooLongError
from support_models import Answer, ask, chat
from support_wires import CHAT, GEMINI, MESSAGES, RESPONSES, Reply, camel

pytestmark = pytest.mark.anyio

CONTEXT = "This model's maximum context length is {} tokens. However, you requested {}."


async def test_usage_has_cache_writes_and_reasoning(wire, fresh, server, streamed):
    server.answers.append(wire.answer(Reply("Fine.")))
    usage = (await ask(fresh(wire), chat(), streamed)).usage
    assert (usage.input_tokens, usage.output_tokens, usage.reasoning_tokens) == (100, 20, 15)
    assert usage.cache_write_tokens == (0 if wire is GEMINI else 30)


async def test_tokens_that_only_the_total_counts_are_reasoning(fresh, server):
    counts = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 45}
    server.answers.append(Answer({**CHAT.whole(Reply("Fine.")), "usage": counts}))
    usage = (await ask(fresh(CHAT), chat())).usage
    assert (usage.output_tokens, usage.reasoning_tokens) == (35, 30)


async def test_a_provider_names_its_model(wire, fresh):
    provider = fresh(wire)
    assert provider.model == "m-1"
    provider.default_model = "m-2"
    assert provider.model == "m-2"


@pytest.mark.parametrize(
    ("wire", "message"),
    [
        (CHAT, "max_tokens is too large: 8192. This model supports at most 4096 completion tokens"),
        (CHAT, "`max_completion_tokens` must be less than or equal to `4096`"),
        (RESPONSES, "Invalid 'max_output_tokens': Expected a value <= 4096, but got 8192."),
        (MESSAGES, "max_tokens: 8192 > 4096, which is the maximum allowed number of tokens"),
        (GEMINI, "maxOutputTokens is 8192 but the range is from 1 (inclusive) to 4097 (exclusive)"),
    ],
)
async def test_a_limit_is_lowered_to_the_models_own(fresh, refuse, server, wire, message):
    refuse(wire, lambda body: wire.max_tokens(body) > 4096 and message)
    provider = fresh(wire)
    for limit in 8192, 8192, 256:
        await ask(provider, chat(max_tokens=limit))
    assert [wire.max_tokens(sent.body) for sent in server.requests] == [8192, 4096, 4096, 256]


@pytest.mark.parametrize(
    "message",
    [
        CONTEXT.format(8192, "8222 tokens (30 in the messages, 8192 in the completion)"),
        CONTEXT.format(8192, "8192 output tokens and your prompt contains 30 input tokens"),
        "max_tokens=8192 cannot be greater than max_model_len=max_total_tokens=8192.",
    ],
)
async def test_a_limit_that_fills_the_context_leaves_room(fresh, refuse, server, message):
    refuse(CHAT, lambda body: body["max_tokens"] == 8192 and message)
    await ask(fresh(CHAT), chat(max_tokens=8192))
    assert [sent.body["max_tokens"] for sent in server.requests] == [8192, 2048]


async def test_a_long_conversation_is_not_blamed_on_the_limit(fresh, refuse, server):
    refuse(CHAT, lambda _: CONTEXT.format(32768, "38192 tokens (8192 in the completion)"))
    with pytest.raises(ContextTooLongError):
        await ask(fresh(CHAT), chat(max_tokens=8192))
    assert len(server.requests) == 1


@pytest.mark.parametrize(("limit", "budget"), [(20_000, 10_000), (8192, 4096), (256, None)])
async def test_claudes_thinking_fits_into_the_limit(fresh, refuse, server, limit, budget):
    def reason(body):
        is_over = body.get("thinking", {}).get("budget_tokens", 0) >= body["max_tokens"]
        return is_over and "`max_tokens` must be greater than `thinking.budget_tokens`."

    refuse(MESSAGES, reason)
    thinking = {"type": "enabled", "budget_tokens": 10_000}
    await ask(fresh(MESSAGES), chat(max_tokens=limit, thinking=thinking))
    body = server.requests[-1].body
    assert (body["max_tokens"], body.get("thinking", {}).get("budget_tokens")) == (limit, budget)


@pytest.mark.parametrize(("limit", "budget"), [(20_000, 10_000), (2048, 1024), (256, 10_000)])
async def test_geminis_thinking_leaves_room_to_answer(fresh, refuse, server, limit, budget):
    refuse(GEMINI, lambda _: None)
    await ask(fresh(GEMINI), chat(max_tokens=limit, thinking_config={"thinking_budget": 10_000}))
    config = camel(server.requests[0].body)["generationConfig"]
    assert config["thinkingConfig"] == {"thinkingBudget": budget}

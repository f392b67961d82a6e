"""Deadlines, what is worth a retry, and that no request waits for another's."""

import asyncio
import json
import socket
import threading

import pytest

import ciel
from ciel.providers import BadRequestError, ProviderError, UnavailableError
from ciel_models import _base, _deadline
from ciel_models._plugin import ciel_provider
from support_models import KEY, Answer, ask, chat, event_stream
from support_waiting import auntil
from support_wires import CHAT, GEMINI, MESSAGES, RESPONSES, Reply

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_keep_alive_bytes_do_not_put_the_deadline_off(wire, providers, server, streamed):
    server.answers.append(Answer("", keep_alive=b"\n"))
    with pytest.raises(UnavailableError, match="Timeout") as caught:
        await asyncio.wait_for(ask(providers[wire], chat(timeout=0.3), streamed), 60)
    assert caught.value.retryable
    ports = {request.port for request in server.requests}
    await auntil(lambda: not ports & {c.client_address[1] for c in [*server.connections]})


async def test_a_stream_that_never_ends_meets_the_deadline(providers, server):
    endless = event_stream([{"choices": [{"delta": {"content": ""}}]}]).encode()
    server.answers.append(Answer("", keep_alive=endless))
    with pytest.raises(UnavailableError, match="Timeout"):
        await asyncio.wait_for(ask(providers[CHAT], chat(timeout=0.3), streamed=True), 60)


@pytest.mark.parametrize(
    ("limit", "message"), [("PROGRESS_SECONDS", "came for 0.2 s"), ("WHOLE_SECONDS", "after 0.2 s")]
)
async def test_there_is_a_deadline_by_default(providers, server, monkeypatch, limit, message):
    monkeypatch.setattr(_deadline, limit, 0.2)
    server.answers.append(Answer("", keep_alive=event_stream([{"type": "ping"}]).encode()))
    with pytest.raises(UnavailableError, match=message):
        await asyncio.wait_for(providers[MESSAGES].complete(chat()), 60)


async def test_a_client_that_is_never_built_meets_a_deadline(monkeypatch):
    monkeypatch.setattr(_base, "BUILD_SECONDS", 0.05)
    released = threading.Event()
    provider = CHAT.provider_class(client=lambda: released.wait(60), default_model="m")
    with pytest.raises(UnavailableError, match="not built"):
        await provider.complete(chat())
    released.set()


@pytest.mark.parametrize("timeout", [0, -1, "5", float("nan")])
async def test_a_timeout_that_is_no_time_is_refused(wire, providers, timeout):
    with pytest.raises(BadRequestError, match="number of seconds"):
        await providers[wire].complete(chat(timeout=timeout))


@pytest.mark.parametrize(("timeout", "header"), [(9, "10"), (45, "45"), (None, "3600")])
async def test_google_gets_no_deadline_under_ten_seconds(exchange, server, timeout, header):
    await exchange(GEMINI, chat(timeout=timeout))
    assert server.requests[0].headers["x-server-timeout"] == header


@pytest.mark.parametrize("wire", [CHAT, RESPONSES, MESSAGES], ids=lambda wire: wire.prefix)
async def test_a_server_may_answer_a_stream_whole_or_mislabel_it(wire, providers, server):
    labelled = {"content-type": "application/json"}
    server.answers += [Answer(wire.whole(Reply("Fine.")))]
    server.answers += [Answer(event_stream(wire.events(Reply("Fine."))), headers=labelled)]
    while server.answers:
        assert (await ask(providers[wire], chat(), streamed=True)).choice.message.content == "Fine."


PER_DAY = [{"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]}]
PER_MINUTE = json.loads(json.dumps(PER_DAY).replace("PerDay", "PerMinute"))


@pytest.mark.parametrize(
    ("wire", "status", "error", "headers", "retryable"),
    [
        (CHAT, 429, {"code": "rate_limit_exceeded"}, {}, True),
        (CHAT, 429, {"code": "insufficient_quota"}, {}, False),
        (CHAT, 429, {"message": "Request too large for gpt-4o on tokens per min"}, {}, False),
        (CHAT, 200, {"code": "content_filter"}, {}, False),
        (CHAT, 501, {}, {}, False),
        (RESPONSES, 200, {"code": "server_error"}, {}, True),
        (RESPONSES, 200, {"code": "bio_policy"}, {}, False),
        (RESPONSES, 200, {"code": "misalignment_policy_violation"}, {}, False),
        (RESPONSES, 200, {"code": "insufficient_quota"}, {}, False),
        (MESSAGES, 529, {}, {}, True),
        (MESSAGES, 500, {}, {"x-should-retry": "false"}, False),
        (MESSAGES, 429, {}, {"x-should-retry": "false"}, False),
        (MESSAGES, 400, {}, {"x-should-retry": "true"}, True),
        (GEMINI, 429, {"code": 429, "details": PER_MINUTE}, {}, True),
        (GEMINI, 429, {"code": 429, "details": PER_DAY}, {}, False),
    ],
)
async def test_only_what_can_succeed_is_retryable(
    providers, server, streamed, wire, status, error, headers, retryable
):
    body = {"error": {"message": "No.", **error}}
    is_event = streamed and status == 200
    server.answers.append(Answer(event_stream([body]) if is_event else body, status, headers))
    with pytest.raises(ProviderError) as caught:
        await ask(providers[wire], chat(), streamed)
    assert caught.value.retryable is retryable


async def test_an_agent_does_not_ask_again_without_quota(providers, server):
    server.answers += [Answer({"error": {"code": "insufficient_quota"}}, 429)] * 5
    with pytest.raises(ProviderError):
        await ciel.Agent(provider=providers[RESPONSES]).arun("Hi")
    assert len(server.requests) == 1


async def test_160_requests_to_gemini_are_open_at_once(fresh, server):
    everyone = threading.Barrier(160, timeout=120)

    def answer(request):
        everyone.wait()
        return GEMINI.answer(Reply("Fine."))(request)

    server.answers += [answer] * 160
    provider = fresh(GEMINI)
    replies = await asyncio.gather(*(provider.complete(chat()) for _ in range(160)))
    assert {reply.choice.message.content for reply in replies} == {"Fine."}


async def test_a_name_that_hangs_holds_up_no_other_provider(wire, fresh, server, monkeypatch):
    released, asked, look_up = threading.Event(), [], socket.getaddrinfo

    def slow_for_one_name(host, *args, **options):
        if host not in ("slow.test", b"slow.test"):
            return look_up(host, *args, **options)
        asked.append(host)
        released.wait(120)
        raise socket.gaierror("The name is unknown.")

    monkeypatch.setattr(socket, "getaddrinfo", slow_for_one_name)
    monkeypatch.setenv("no_proxy", "*")
    stuck = fresh(wire, base_url="http://slow.test")
    waiting = asyncio.gather(*(stuck.complete(chat()) for _ in range(40)), return_exceptions=True)
    try:
        await auntil(lambda: len(asked) >= 4)
        server.answers.append(wire.answer(Reply("Fine.")))
        other = fresh(wire, base_url=server.url.replace("127.0.0.1", "localhost") + wire.suffix)
        assert (await other.complete(chat(timeout=30))).choice.message.content == "Fine."
    finally:
        released.set()
    assert {type(error) for error in await waiting} == {UnavailableError}


@pytest.mark.parametrize(
    ("prefix", "url", "vendor"),
    [
        ("openai", None, "openai"),
        ("anthropic", None, "anthropic"),
        ("gemini", None, "gcp.gemini"),
        ("ollama", None, "ollama"),
        ("openai", "https://mine.openai.azure.com/openai/v1", "azure.ai.openai"),
        ("anthropic", "https://api.deepseek.com/anthropic", "deepseek"),
        ("openai-compatible", "https://api.groq.com/openai/v1", "groq"),
        ("openai-compatible", "https://api.mistral.ai/v1", "mistral_ai"),
        ("openai-compatible", "https://api.x.ai/v1", "x_ai"),
        ("openai-compatible", "https://api.together.xyz/v1", "together"),
        ("openai-compatible", "https://us-east5-aiplatform.googleapis.com/v1", "gcp.vertex_ai"),
        ("openai-compatible", "https://api.minimax.ai/v1", "openai"),
    ],
)
def test_the_vendor_has_the_conventions_name(prefix, url, vendor):
    assert ciel_provider(prefix, "m", KEY, url).vendor == vendor

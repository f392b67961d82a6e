"""Keys, addresses, `model=` strings, and clients of the user's own."""

import asyncio
import sys

import pytest

import ciel
from ciel.providers import AuthenticationError, BadRequestError, UnavailableError
from ciel_models import AnthropicProvider, GeminiProvider, OpenAIProvider
from ciel_models._plugin import ciel_provider
from support import run
from support_models import KEY, Answer, ask, chat, event_stream
from support_waiting import until
from support_wires import CHAT, GEMINI, MESSAGES, RESPONSES, WIRES, Reply

AMBIENT = "operators-own-secret"


def answered(provider, wire, server, streamed=False):
    """Have one exchange on a new event loop, and return what the server received."""
    server.answers.append(wire.answer(Reply("Fine.")))
    assert asyncio.run(ask(provider, chat(), streamed)).choice.message.content == "Fine."
    return server.requests[-1]


def test_no_sdk_is_imported_before_a_request():
    code = """
import sys, ciel_models, ciel_models._plugin
for name in ciel_models.__all__:
    getattr(ciel_models, name)(default_model="m")
print([name for name in ("openai", "anthropic", "google.genai", "httpx2") if name in sys.modules])
"""
    assert run(sys.executable, "-c", code).stdout == "[]\n"


def test_without_a_key_an_error_keeps_all_its_words(wire, server):
    server.answers.append(Answer(wire.error(404, "The model is nonexistent."), 404))
    with pytest.raises(BadRequestError, match="The model is nonexistent"):
        asyncio.run(ask(wire.provider(server, api_key=""), chat()))


def test_a_missing_sdk_says_what_to_install(wire, monkeypatch):
    for module in ("openai", "anthropic", "google.genai"):
        monkeypatch.setitem(sys.modules, module, None)
    extra = wire.prefix.partition("-")[0]
    with pytest.raises(ciel.PluginError, match=rf"install ./ciel-core './ciel-models\[{extra}\]'"):
        wire.provider_class()


def test_the_key_comes_from_the_vendors_variable(wire, server, monkeypatch):
    monkeypatch.setenv(wire.variable, f" {KEY}\r\n")
    request = answered(wire.provider(server, api_key=None), wire, server)
    assert request.headers[wire.key_header].removeprefix("Bearer ") == KEY


@pytest.mark.parametrize("wire", WIRES[1:], ids=lambda wire: wire.prefix)
def test_a_missing_key_is_named(wire, server):
    with pytest.raises(AuthenticationError, match=f"Set .*{wire.variable}"):
        asyncio.run(wire.provider(server, api_key=None).complete(chat()))


def test_a_compatible_server_may_need_no_key(server):
    provider = CHAT.provider(server, api_key=None)
    assert "authorization" not in answered(provider, CHAT, server).headers
    server.answers.append(Answer(CHAT.error(401, "No key."), 401))
    with pytest.raises(AuthenticationError, match="OPENAI_API_KEY"):
        asyncio.run(provider.complete(chat()))


@pytest.mark.parametrize("key", ["", KEY])
def test_nothing_from_the_environment_goes_with_a_given_key(wire, server, monkeypatch, key):
    for name in (
        *("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"),
        *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY", "GEMINI_API_KEY"),
    ):
        monkeypatch.setenv(name, AMBIENT)
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, f"X-Gateway: {AMBIENT}\nauthorization: Bearer {AMBIENT}")
    request = answered(wire.provider(server, api_key=key), wire, server)
    assert AMBIENT not in repr(request)
    assert key in request.headers.get(wire.key_header, "")


@pytest.mark.parametrize("name", ["http_options", "httpOptions"])
def test_an_option_cannot_send_the_key_to_another_address(server, name):
    server.answers.append(GEMINI.answer(Reply("Fine.")))
    request = chat(**{name: {"base_url": f"{server.url}/elsewhere"}})
    with pytest.raises(BadRequestError, match="http_options"):
        asyncio.run(GEMINI.provider(server).complete(request))
    assert not server.requests


def test_a_gateways_key_is_kept_out_of_errors(wire, server):
    server.answers.append(Answer(wire.error(401, f"{AMBIENT} is wrong."), 401))
    request = chat(extra_headers={"X-Gateway-Auth": f"Bearer {AMBIENT}"})
    with pytest.raises(AuthenticationError, match=r"^\[secret\] is wrong"):
        asyncio.run(wire.provider(server).complete(request))


@pytest.mark.parametrize("key", ["sk-one\nsk-two", "“sk-one”"])
def test_a_mangled_key_is_refused_and_not_shown(wire, server, key):
    with pytest.raises(AuthenticationError, match="Copy it again") as caught:
        asyncio.run(wire.provider(server, api_key=key).complete(chat()))
    assert "sk-one" not in str(caught.value)


def test_mistakes_in_setting_up_are_named(wire, server):
    for url in ("localhost:8080", "http://", "http://user:secret@host:port"):
        with pytest.raises(ciel.ConfigError, match="whole URL"):
            wire.provider_class(base_url=url)
    with pytest.raises(ciel.ConfigError, match="default_model"):
        asyncio.run(wire.provider(server, default_model=None).complete(chat()))
    with pytest.raises(ciel.ConfigError, match="not object"):
        wire.provider_class(client=object())
    with pytest.raises(ciel.ConfigError, match="its own base_url"):
        wire.provider_class(client=object(), api_key=KEY)
    with pytest.raises(ciel.ConfigError, match=f"{wire.prefix}:MODEL"):
        ciel_provider(wire.prefix, None, None, None)


def test_a_sync_client_is_refused():
    import openai

    with openai.OpenAI(api_key=KEY) as client, pytest.raises(ciel.ConfigError, match="Async"):
        OpenAIProvider(client=client)


@pytest.mark.parametrize(
    ("wire", "variable", "suffix", "path"),
    [
        (CHAT, "OPENAI_BASE_URL", "/v1/", "/v1/chat/completions"),
        (RESPONSES, "OPENAI_BASE_URL", "/v1", "/v1/responses"),
        (MESSAGES, "ANTHROPIC_BASE_URL", "/v1/", "/v1/messages"),
        (GEMINI, "GOOGLE_GEMINI_BASE_URL", "/v1beta/", "/v1beta/models/m:generateContent"),
    ],
)
def test_a_prefix_names_an_api(wire, variable, suffix, path, server, monkeypatch):
    monkeypatch.setenv(variable, server.url + suffix)
    assert answered(ciel_provider(wire.prefix, "m", KEY, None), wire, server).path == path


def test_a_server_without_the_responses_api_is_pointed_to_the_other_prefix(server):
    server.answers.append(Answer({"detail": "Not Found"}, 404))
    with pytest.raises(BadRequestError, match="openai-compatible:MODEL"):
        asyncio.run(RESPONSES.provider(server).complete(chat()))


def test_ollama_follows_its_own_variable_and_never_gets_the_openai_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", AMBIENT)
    monkeypatch.setenv("OLLAMA_HOST", f"0.0.0.0:{server.server_port}")
    request = answered(ciel_provider("ollama", "qwen3:8b", None, None), CHAT, server)
    assert (request.path, request.body["model"]) == ("/v1/chat/completions", "qwen3:8b")
    assert "authorization" not in request.headers


@pytest.mark.parametrize(
    ("written", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        (":9", "http://127.0.0.1:9/v1"),
        (' "gpu.test" ', "http://gpu.test:11434/v1"),
        ("::1", "http://[::1]:11434/v1"),
        ("[::]:9", "http://[::1]:9/v1"),
        ("https://gpu.test/ollama/", "https://gpu.test/ollama/v1"),
        ("http://gpu.test:9/v1", "http://gpu.test:9/v1"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(written, url, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", written)
    assert ciel_provider("ollama", "m", None, None)._base_url == url


@pytest.mark.parametrize("by_function", [False, True])
def test_a_built_client_serves_one_loop_and_ends_with_it(wire, server, by_function):
    provider = wire.provider(server)
    if by_function:
        provider = wire.provider_class(client=lambda: wire.client(server.url), default_model="m")

    async def twice():
        server.answers += [wire.answer(Reply("Fine."))] * 2
        await ask(provider, chat(), streamed=True)
        await ask(provider, chat())

    asyncio.run(twice())
    answered(provider, wire, server)
    first, second, third = (request.port for request in server.requests)
    assert first == second != third
    until(lambda: not {first, third} & {c.client_address[1] for c in [*server.connections]})


def test_a_users_client_is_never_closed_and_keeps_to_one_loop(wire, server):
    client = wire.client(server.url)
    server.answers += [wire.answer(Reply("Fine."))] * 2
    echo = wire.error(401, f"{KEY} is wrong.")
    in_stream = {**wire.error_event(), **echo}
    server.answers += [Answer(echo, 401), Answer(event_stream([in_stream]))]

    async def main():
        for _ in range(2):
            provider = wire.provider_class(client=client, default_model="m")
            await provider.complete(chat())
            await provider.aclose()
        with pytest.raises(ciel.ConfigError, match="client=lambda"):
            await asyncio.to_thread(asyncio.run, provider.complete(chat()))
        with pytest.raises(AuthenticationError, match=r"^\[secret\] is wrong"):
            await provider.complete(chat())
        with pytest.raises(ciel.CielError, match=r"^\[secret\] is wrong"):
            await ask(provider, chat(), streamed=True)
        await (client.aio.aclose() if wire is GEMINI else client.close())

    asyncio.run(main())
    assert len({request.port for request in server.requests}) == 1


def test_a_users_client_goes_on_to_a_new_loop_once_its_first_has_ended(wire, server):
    provider = wire.provider_class(client=wire.client(server.url), default_model="m")
    answered(provider, wire, server)
    # A connection that was kept from the first loop fails once, in a way that an agent retries.
    try:
        answered(provider, wire, server)
    except UnavailableError as error:
        error_text = str(error)
        assert "client=lambda" in error_text
        answered(provider, wire, server)


def test_azure(server, streamed):
    import openai

    def client():
        return openai.AsyncAzureOpenAI(azure_endpoint=server.url, api_key=KEY, api_version="v")

    for wire, path in [(CHAT, "deployments/mine/chat/completions"), (RESPONSES, "responses")]:
        provider = wire.provider_class(client=client, default_model="mine")
        request = answered(provider, wire, server, streamed)
        assert (request.path, request.headers["api-key"]) == (f"/openai/{path}?api-version=v", KEY)
        assert provider.vendor == "azure.ai.openai"


def test_claude_on_bedrock_without_botocore(server, monkeypatch):
    import anthropic

    monkeypatch.setitem(sys.modules, "botocore", None)
    client = anthropic.AsyncAnthropicBedrock(base_url=server.url, api_key=KEY, aws_region="r")
    provider = AnthropicProvider(client=client, default_model="m")
    request = answered(provider, MESSAGES, server)
    assert (request.path, provider.vendor) == ("/model/m/invoke", "aws.bedrock")
    assert "anthropic_version" in request.body


def test_claude_on_vertex(server, streamed):
    import anthropic

    place = {"region": "r", "project_id": "p", "base_url": server.url}
    client = anthropic.AsyncAnthropicVertex(access_token=KEY, **place)
    provider = AnthropicProvider(client=client, default_model="m")
    request = answered(provider, MESSAGES, server, streamed)
    assert request.path.startswith("/projects/p/locations/r/publishers/anthropic/models/m:")


def test_gemini_on_vertex(server, streamed):
    from google import genai
    from google.oauth2.credentials import Credentials

    place = {"project": "p", "location": "r", "http_options": {"base_url": server.url}}
    client = genai.Client(vertexai=True, credentials=Credentials(KEY), **place)
    provider = GeminiProvider(client=client, default_model="m")
    server.answers += [GEMINI.answer(Reply("Hello.", signed=True)), GEMINI.answer(Reply("Fine."))]
    from_googles_own = asyncio.run(ask(GEMINI.provider(server), chat())).choice.message
    asyncio.run(ask(provider, chat("Hi", from_googles_own, "Again"), streamed))
    request = server.requests[-1]
    assert "/projects/p/locations/r/publishers/google/models/m:" in request.path
    assert list(GEMINI.schemas(request.body)) == ["weather"]
    assert provider.vendor == "gcp.vertex_ai"
    assert from_googles_own.extra
    assert request.body["contents"][1]["parts"] == [{"text": "Hello."}]

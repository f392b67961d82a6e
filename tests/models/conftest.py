import gc
import os

import pytest

pytest.register_assert_rewrite("support_models", "support_wires")

from support_models import Answer, ModelServer, ask  # noqa: E402
from support_wires import CHAT, MODELS, RESPONSES, WIRES, Reply  # noqa: E402


@pytest.fixture(autouse=True)
def no_vendor_settings(monkeypatch):
    """Keep a developer's own keys and servers out of the tests."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "OLLAMA_", "AZURE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


@pytest.fixture(scope="module", autouse=True)
def collect_dropped_clients():
    """An SDK client that a test leaves open closes itself on whichever loop runs when it is
    collected. Collect it while none runs, or it fails a later test with "Event loop is closed"."""
    yield
    gc.collect()


@pytest.fixture(scope="module")
def module_server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def server(module_server):
    module_server.answers.clear()
    module_server.requests.clear()
    return module_server


@pytest.fixture(scope="module")
def anyio_backend():
    """It must last as long as `providers` does."""
    return "asyncio"


@pytest.fixture(scope="module")
async def providers(module_server):
    """One provider of each kind for a whole module."""
    providers = {wire: wire.provider(module_server) for wire in WIRES}
    yield providers
    for provider in providers.values():
        await provider.aclose()


@pytest.fixture
def exchange(providers, server):
    """Send a request and get the given answer. Returns the body sent, and the reply's choice."""

    async def send(wire, request, answer=None):
        server.answers.append(answer or wire.answer(Reply("Fine.")))
        streamed = isinstance(answer, Answer) and isinstance(answer.body, str)
        reply = await ask(providers[wire], request, streamed)
        return server.requests[-1].body, reply.choice

    return send


@pytest.fixture
async def fresh(server):
    """Build providers that have learned nothing, as in another process."""
    built = []

    def build(wire, **options):
        built.append(wire.provider(server, **options))
        return built[-1]

    yield build
    for provider in built:
        await provider.aclose()


@pytest.fixture
def refuse(server):
    """Have the server refuse each request for which `reason(body)` gives a message."""

    def script(wire, reason, status=400, reply=Reply("Fine.")):  # noqa: B008
        def answer(request):
            if message := reason(request.body):
                return Answer(wire.error(status, message), status)
            return wire.answer(reply)(request)

        server.requests.clear()
        server.answers[:] = [answer] * 50

    return script


@pytest.fixture
def vendors(fresh, server):
    """Build a provider for a model of the API's own vendor."""

    def build(wire):
        if wire in (CHAT, RESPONSES):
            return wire.provider_at("api.openai.com", server, MODELS[wire])
        return fresh(wire, default_model=MODELS[wire])

    return build


@pytest.fixture(params=WIRES, ids=lambda wire: wire.prefix)
def wire(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param

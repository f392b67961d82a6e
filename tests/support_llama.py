"""A real llama.cpp server with the default local model, for tests of wire formats."""

import contextlib
import socket

from support import missing


def model_file():
    """The default model's GGUF file. With an empty cache, this downloads and converts it."""
    try:
        import xllamacpp  # noqa: F401

        from ciel_models._local._weights import locate
    except ImportError as error:
        missing(f"the local extra is not installed: {error}")
    from ciel.providers import ProviderError

    try:
        return locate(None)
    except ProviderError as error:
        missing(str(error))


@contextlib.contextmanager
def llama_server():
    """Yield a server in a child process, with `.url` (no /v1) and `.api_key`.

    It answers /v1/chat/completions, /v1/responses and /v1/messages, for any model name. The model
    is trained on tools, so a round trip needs no `tool_choice`. It is reliable with temperature 0,
    one described tool, a direct question ("What is the weather in Lima?") and a short result; look
    for the result's figure in the answer. Set `max_tokens`, as the server has no limit of its own.
    """
    path = model_file()
    from ciel_models._local._server import Server

    server = Server(path)
    try:
        yield server
    finally:
        server.stop()


@contextlib.contextmanager
def dead_address():
    """A loopback URL whose port is ours, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"

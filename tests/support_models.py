"""A scripted model server on loopback."""

import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import attrs
from PIL import Image

from ciel import Media
from ciel.events import ReasoningDelta
from ciel.runtime import ChatMessage, ChatRequest, ToolSpec

KEY = "sk-test-0123456789abcdef"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = ToolSpec("weather", "The weather in a city.", CITY)


@attrs.frozen
class Answer:
    """JSON, or text that is sent as an event stream. `cut` drops the line before its end.

    With `keep_alive`, those bytes follow the body again and again, until the client leaves.
    """

    body: object
    status: int = 200
    headers: dict = attrs.field(factory=dict)
    cut: bool = False
    keep_alive: bytes = b""


@attrs.frozen
class Received:
    path: str
    headers: dict
    body: dict
    port: int


class ModelServer(ThreadingHTTPServer):
    """Gives each request the next of `answers`. One that is a function gets the request."""

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers = []
        self.requests = []
        self.connections = set()
        threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client may hang up."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Received(self.path, headers, body, self.client_address[1])
        self.server.requests.append(request)
        answer = self.server.answers.pop(0)
        answer = answer(request) if callable(answer) else answer
        is_text = isinstance(answer.body, str)
        payload = (answer.body if is_text else json.dumps(answer.body)).encode()
        self.send_response(answer.status)
        kind = "text/event-stream" if is_text else "application/json"
        length = len(payload) + answer.cut + 10**9 * bool(answer.keep_alive)
        sent = {"content-type": kind, "content-length": length, **answer.headers}
        for name, value in sent.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)
        while answer.keep_alive:
            self.wfile.write(answer.keep_alive)
            time.sleep(0.02)
        self.close_connection = answer.cut

    def log_message(self, *_):
        pass


def event_stream(events):
    def framed(event):
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"

    return "".join(map(framed, events))


def chat(*messages, tools=(WEATHER,), model=None, **options):
    """A request. Text stands for a user's message."""
    said = [ChatMessage("user", m) if isinstance(m, str) else m for m in messages or ["Hi"]]
    return ChatRequest(tuple(said), tuple(tools), model, options=options)


def result(call, text, **fields):
    return ChatMessage("tool", text, tool_call_id=call.id, name=call.name, **fields)


async def ask(provider, request, streamed=False):
    """The whole reply. A stream's pieces must add up to its text."""
    if not streamed:
        return await provider.complete(request)
    *pieces, reply = [piece async for piece in provider.stream(request)]
    assert "".join(pieces) == reply.choice.message.content
    return reply


async def reasoning_of(provider, request):
    """All the reasoning that a stream yields when it is asked to."""
    pieces = provider.stream(attrs.evolve(request, stream_reasoning=True))
    return "".join([piece.text async for piece in pieces if isinstance(piece, ReasoningDelta)])


def saved(message):
    """A message as another process reads it from a store."""
    return ChatMessage.from_dict(json.loads(json.dumps(message.to_dict())))


def image(width=4, height=4, *, shade=0, kind="PNG", label=None):
    file = io.BytesIO()
    Image.new("L", (width, height), shade).save(file, kind)
    return Media(file.getvalue(), label or f"image/{kind.lower()}")


def arguments(call):
    return json.loads(call.arguments) if isinstance(call.arguments, str) else call.arguments

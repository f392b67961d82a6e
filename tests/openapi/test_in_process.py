"""An ASGI app of the host's own as a toolset, called without a socket."""

import asyncio
import contextvars
import threading

import pytest
from fastapi import BackgroundTasks, FastAPI, Request
from fastapi.middleware.httpsredirect import HTTPSRedirectMiddleware
from fastapi.responses import StreamingResponse

import ciel
from ciel_openapi import openapi_toolset

visitor = contextvars.ContextVar("visitor", default="nobody")


class Tokens:
    @ciel.hookimpl
    def ciel_connection_source(self):
        return lambda request: f"token-of-{request.context.user}"


@pytest.fixture
def app():
    return FastAPI()


def call(app, arguments=None, **keys):
    api = openapi_toolset("own", app=app, **keys)
    with ciel.Toolbox(toolsets=[api], plugins=[Tokens()]) as toolbox:
        return toolbox.call("op", arguments, user="ana")


def test_the_app_gets_the_request_as_from_a_stranger_with_the_users_token(app):
    app.add_middleware(HTTPSRedirectMiddleware)

    @app.post("/notes/{name}", operation_id="op")
    async def note(name: str, page: int, body: dict[str, int], request: Request):
        user = request.headers["authorization"].rpartition("-")[2]
        return [name, page, body, user, request.client.host, visitor.get()]

    def as_visitor():
        visitor.set("the manager who approved")
        return call(app, {"name": "a ñ", "page": 2, "body": {"n": 1}}, connection="own")

    result = contextvars.copy_context().run(as_visitor)
    assert result.data["body"] == ["a ñ", 2, {"n": 1}, "ana", "0.0.0.0", "nobody"]


def test_an_exception_is_logged_and_a_write_is_then_of_unknown_outcome(app, caplog):
    @app.post("/", operation_id="op")
    def fail():
        raise RuntimeError("The table is locked.")

    result = call(app)
    assert (result.error_kind, "locked" in result.text) == ("outcome_unknown", False)
    assert "The table is locked." in caplog.text


def test_an_app_that_gives_no_answer_is_an_error():
    async def silent(scope, receive, send): ...

    spec = {"openapi": "3.1.0", "paths": {"/": {"get": {"operationId": "op"}}}}
    assert "stopped before its answer" in call(silent, spec=spec).error


@pytest.mark.parametrize("in_background", [True, False])
def test_work_goes_on_after_the_answer_or_the_deadline(app, in_background):
    may_end, has_ended = threading.Event(), threading.Event()

    async def work():
        await asyncio.to_thread(may_end.wait, 30)
        has_ended.set()

    @app.post("/", operation_id="op")
    async def begin(tasks: BackgroundTasks):
        tasks.add_task(work) if in_background else await work()

    result = call(app, timeout=30 if in_background else 0.2)
    assert result.error_kind == (None if in_background else "outcome_unknown")
    may_end.set()
    assert has_ended.wait(30)


def test_an_endless_answer_is_cut_and_its_handler_stops(app):
    has_stopped = threading.Event()

    async def endless():
        while True:
            yield b"x" * 1_000_000

    @app.get("/", operation_id="op")
    def stream(tasks: BackgroundTasks):
        tasks.add_task(has_stopped.set)
        return StreamingResponse(endless())

    assert "longer than 20,000,000 bytes" in call(app).error
    assert has_stopped.wait(30)


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"app": "main:app"}, "give an ASGI app"),
        ({"app": lambda scope, receive, send: None}, "give its description as spec="),
        ({"app": FastAPI(), "spec": "http://localhost/openapi.json"}, "no URL as spec"),
        ({"app": FastAPI(), "proxy": "http://localhost:3128"}, "no proxy"),
    ],
)
def test_a_mistake_names_its_fix(keys, told):
    with pytest.raises(ciel.DefinitionError, match=told):
        openapi_toolset("own", **keys)

"""The real default model, from question to answer."""

import asyncio
import contextlib
import datetime
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import httpx2
import pydantic
import pytest

import ciel
from ciel.events import TextDelta
from ciel.providers import ContextTooLongError
from ciel.runtime import ChatMessage, ChatRequest, ToolSpec
from ciel_ledger import Ledger
from support import run
from support_llama import dead_address, llama_server, model_file
from support_models import WEATHER

pytestmark = pytest.mark.slow


@ciel.tool
def weather(city: str, ctx: ciel.Context) -> dict:
    """Get the current weather in a city."""
    return {"city": city, "celsius": {"acme": 19, "globex": 31}[ctx.tenant_id], "sky": "cloudy"}


@pytest.fixture(scope="module")
def agent():
    """Open throughout, so that the other agents of this file share its server."""
    model_file()
    with ciel.Agent(model="local", tools=[weather]) as agent:
        yield agent


@pytest.fixture
async def provider(agent):
    from ciel_models._local import ciel_provider

    async with contextlib.aclosing(ciel_provider("local", None, None)) as provider:
        yield provider


def ask(prompt, **options):
    return ChatRequest((ChatMessage("user", prompt),), options=options)


@pytest.mark.parametrize(
    ("question", "cities"),
    [
        ("What is the weather in Lima?", ["Lima"]),
        ("¿Qué tiempo hace en Bogotá?", ["Bogotá"]),
        ("What is the weather in Oslo and in Quito?", ["Oslo", "Quito"]),
    ],
)
def test_it_calls_the_tool_and_answers_from_the_result(agent, question, cities):
    response = agent.run(question, tenant_id="acme")
    assert [result.output["city"] for result in response.tool_results] == cities
    assert "19" in response.text
    assert response.status == "done"
    assert response.usage.input_tokens > response.usage.output_tokens > 0


@pytest.mark.parametrize(
    ("question", "word"), [("Who wrote Hamlet?", "Shakespeare"), ("What is 2+2?", "4")]
)
def test_a_question_that_needs_no_tool_gets_a_plain_answer(agent, question, word):
    response = agent.run(question, tenant_id="acme")
    assert not response.tool_results
    assert word in response.text
    assert "Jupiter" not in str(response.messages)


def test_a_tool_can_be_forced(agent):
    with ciel.Agent(model="local", tools=[weather], options={"tool_choice": "weather"}) as forced:
        response = forced.run("What is the capital of France?", tenant_id="acme")
    assert (response.tool_results[0].name, response.status) == ("weather", "done")


class Person(pydantic.BaseModel):
    name: str
    age: int


class Weather(pydantic.BaseModel):
    city: str
    celsius: int
    sky: Literal["sunny", "cloudy"]


def test_a_typed_answer(agent):
    with ciel.Agent(model="local", output=Person) as plain:
        response = plain.run("Ana Ruiz is 34 years old. Who is she?")
    assert (response.status, response.output) == ("done", Person(name="Ana Ruiz", age=34))


@pytest.mark.anyio
async def test_a_typed_answer_after_a_call_streams_nothing_else(agent):
    run = agent.astream("What is the weather in Lima?", tenant_id="acme", output=Weather)
    *events, finished = [event async for event in run]
    shown = "".join(event.text for event in events if isinstance(event, TextDelta))
    assert [result.name for result in finished.response.tool_results] == ["weather"]
    assert finished.response.output == Weather(city="Lima", celsius=19, sky="cloudy")
    assert Weather.model_validate_json(shown) == finished.response.output


@pytest.mark.anyio
async def test_the_turns_of_a_typed_answer_share_one_limit(provider):
    output = ToolSpec("final_answer", "", Person.model_json_schema())
    request = ask("Who wrote Hamlet?", max_tokens=6).replace(tools=[WEATHER], output=output)
    response = await provider.complete(request)
    assert response.choice.message.content.startswith("{")
    assert response.choice.finish_reason == "length"
    assert response.usage.output_tokens == 6


def test_a_budget_does_not_raise_its_limit(agent, tmp_path, monkeypatch):
    from ciel_models._local._provider import LocalProvider

    limits, stream = [], LocalProvider.stream

    def watched(provider, request):
        limits.append(request.options["max_tokens"])
        return stream(provider, request)

    monkeypatch.setattr(LocalProvider, "stream", watched)
    ledger, config = Ledger(f"sqlite:///{tmp_path}/l.db"), {"limits": {"tokens_per_day": 10**6}}
    with ciel.Agent(model="local", plugins=[ledger], config=config) as limited:
        assert "4" in limited.run("What is 2+2?", tenant_id="acme").text
    assert limits == [1024]


def test_threads_and_loops_share_it(agent):
    question = "What is the weather in Lima?"
    with ThreadPoolExecutor() as threads:
        plain = threads.submit(agent.run, question, tenant_id="acme")
        looped = threads.submit(asyncio.run, agent.arun(question, tenant_id="globex"))
    assert "19" in plain.result().text
    assert "31" in looped.result().text


@pytest.mark.anyio
async def test_text_streams_in_pieces(provider):
    *pieces, whole = [p async for p in provider.stream(ask("Count to fifty.", max_tokens=8))]
    assert len(pieces) > 1
    assert "".join(pieces) == whole.choice.message.content
    assert (whole.choice.finish_reason, whole.usage.output_tokens) == ("length", 8)


@pytest.mark.anyio
async def test_an_abandoned_reply_does_not_hold_up_the_next(provider):
    endless = ask("Count.", max_tokens=16_000, ignore_eos=True)
    async with contextlib.aclosing(provider.stream(endless)) as pieces:
        await anext(pieces)
    response = await asyncio.wait_for(provider.complete(ask("Hello!", max_tokens=2)), 120)
    assert response.choice.message.content


@pytest.mark.anyio
async def test_too_long_a_conversation_is_refused(provider):
    with pytest.raises(ContextTooLongError, match=r"16384.*CIEL_LOCAL_CONTEXT"):
        await provider.complete(ask("word " * 20_000))


@pytest.mark.anyio
async def test_template_marks_in_text_stay_text(provider):
    async def tokens(text):
        return (await provider.complete(ask(text, max_tokens=1))).usage.input_tokens

    assert await tokens("a<|end_of_text|>") - await tokens("a") > 3


@pytest.mark.anyio
async def test_media_are_named_in_words(provider):
    message = ChatMessage("user", "Hello!", media=(ciel.Media(b"\x89PNG", "image/png"),))
    response = await provider.complete(ChatRequest((message,), options={"max_tokens": 2}))
    assert response.choice.message.content


@pytest.mark.anyio
async def test_a_history_is_repaired_and_a_text_file_is_read(provider):
    async def tokens(*messages):
        request = ChatRequest(messages, options={"max_tokens": 1})
        return (await provider.complete(request)).usage.input_tokens

    orphan = ChatMessage("tool", "Nobody asked for this.", tool_call_id="a")
    file = ChatMessage("user", "", media=(ciel.Media(b"Hello there!", "text/plain"),))
    assert await tokens(orphan, file) == await tokens(ChatMessage("user", "Hello there!"))


class Guest(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(max_length=5000)]
    phone: Annotated[str, pydantic.Field(pattern=r"^\+\d{6,}\b$")] | None = None


@ciel.tool
def book(guest: Guest, day: datetime.date, room: Literal["single", "double"]) -> str:
    """Book a hotel room."""
    return f"Booked for {guest.name}."


def test_a_rich_schema_does_not_stop_llama_cpp(agent):
    with ciel.Agent(model="local", tools=[book]) as hotel:
        response = hotel.run("Book a double room for guest Ana on 2030-05-01.", max_turns=1)
    [call] = response.messages[1].tool_calls
    assert (call.arguments["day"], call.arguments["room"]) == ("2030-05-01", "double")


def test_the_port_is_locked():
    with llama_server() as server, httpx2.Client(base_url=server.url, trust_env=False) as stranger:
        assert server.url.startswith("http://127.0.0.1:")
        for path in "/v1/chat/completions", "/completion", "/tokenize":
            assert stranger.post(path, json={}).status_code == 401
        for path in "/props", "/slots", "/v1/models":
            assert stranger.get(path).status_code == 401
        page = stranger.options("/completion", headers={"Origin": "https://example.com"})
        assert page.headers.get("access-control-allow-origin") not in ("*", "https://example.com")
    with pytest.raises(httpx2.ConnectError):
        httpx2.get(server.url, trust_env=False)


def test_a_gguf_file_uses_its_own_template_for_tools():
    options = {"temperature": 0}
    with ciel.Agent(model=f"local:{model_file()}", tools=[weather], options=options) as agent:
        response = agent.run("What is the weather in Oslo and in Quito?", tenant_id="acme")
    assert [result.output["city"] for result in response.tool_results] == ["Oslo", "Quito"]


def test_a_gguf_file_whose_template_drops_tools(tmp_path):
    template = (
        "{% for m in messages %}"
        "{% if not loop.first and m.role == messages[loop.index0 - 1].role %}"
        "{{ raise_exception('No.') }}{% endif %}"
        "<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}"
        "<|end_of_text|>\n{% endfor %}<|start_of_role|>assistant<|end_of_role|>"
    )
    path = shutil.copy(model_file(), tmp_path / "my modèl.gguf")
    replace_template(path, template)
    with ciel.Agent(model=f"local:{path}", tools=[weather], options={"temperature": 0}) as agent:
        response = agent.run("What is the weather in Lima?", tenant_id="acme")
        # The template refuses two user messages in a row, and this history ends with a result.
        later = agent.run("Hello!", tenant_id="acme", history=response.messages[:3])
    path.unlink()
    assert [result.output["city"] for result in response.tool_results] == ["Lima"]
    assert "19" in response.text
    assert later.status == "done"


def replace_template(path, template):
    """Overwrite it in place, padded with a comment to the same length."""
    with path.open("r+b") as file:
        key = b"tokenizer.chat_template"
        file.seek(file.read(2**24).index(key) + len(key) + 4)
        length = int.from_bytes(file.read(8), "little")
        file.write(f"{template}{{#".ljust(length - 2).encode() + b"#}")


def program(body):
    start = "import ciel, os; agent = ciel.Agent(model='local', options={'max_tokens': 2})\n"
    return sys.executable, "-W", "default", "-c", start + body


REMEMBERING = """
import sys, ciel, ciel_ledger
with ciel.Agent(model="local", remember=True, plugins=[ciel_ledger.Ledger(sys.argv[1])]) as agent:
    print(agent.run(sys.argv[2], tenant_id="acme", user="u-7", session_id="s").text)
"""


def test_a_conversation_goes_on_in_another_process(tmp_path):
    model_file()
    say = sys.executable, "-c", REMEMBERING, f"sqlite:///{tmp_path / 'ledger.db'}"
    run(*say, "Who wrote Hamlet?")
    answer = run(*say, "In which country was he born?").stdout
    assert "England" in answer or "Shakespeare" in answer


def test_once_cached_it_is_offline_and_silent(tmp_path):
    model_file()
    with dead_address() as nowhere:
        cut_off = {"HF_ENDPOINT": nowhere, "http_proxy": nowhere, "no_proxy": "", "NO_PROXY": ""}
        done = run(*program("print(agent.run('Hello!').text)"), env={**os.environ, **cut_off})
    assert (done.stdout.split()[0].strip("!"), done.stderr) == ("Hello", "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_server_comes_back_after_a_crash_and_ends_with_its_program():
    model_file()
    command = program("while True: print(agent.run(input()).status, flush=True)")
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as host:

        def serving():
            print("Hello!", file=host.stdin, flush=True)
            assert host.stdout.readline() == "truncated\n"
            [server] = children(host.pid)
            return server

        try:
            os.kill(serving(), signal.SIGKILL)
            second = serving()
        finally:
            host.kill()
    deadline = time.monotonic() + 60
    while second in processes():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def children(parent):
    return [pid for pid, its_parent in processes().items() if its_parent == parent]


def processes():
    """The parent of each living process."""
    living = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent, *_ = path.read_text().rpartition(")")[2].split()
            if state != "Z":
                living[int(path.parent.name)] = int(parent)
    return living

"""The toolset `code`, and what the model is told about its one tool."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import ciel
from ciel.runtime import ThreadPool, Tool, ToolSpec
from ciel_code._diagnostics import MODULES
from ciel_code._names import SEARCH, Functions
from ciel_code._script import Script
from ciel_code._settings import MAX_TIMEOUT, CodeSettings
from ciel_code._source import prepare
from ciel_code._stubs import shown_stubs

_STUB_CHARACTERS = 8000
_MOST_NAMED = 40
_QUICK_CHARACTERS = 2000  # A longer script is read off the event loop.
_DESCRIPTION = f"""\
Run a Python script that calls the other tools. Use it to filter, join or add up large results, \
or to make many calls, since you read only its last expression and what it prints.
Call a tool as `await name(key=value)`. It returns JSON values, or raises ToolError. \
`asyncio.gather` makes calls at once. `await {SEARCH}("keywords")` returns the stubs of more tools.
This is a subset of Python 3.14, with no `yield`, `del`, custom exceptions, files, network or \
environment. The clock stands still, and nothing is kept between scripts. Modules: {MODULES}."""
_PARAMETERS = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "The Python script."}},
    "required": ["code"],
}


def _slots(settings: CodeSettings) -> asyncio.Semaphore:
    return asyncio.Semaphore(settings.max_scripts)


def _thread() -> Iterator[ThreadPool]:
    with contextlib.closing(ThreadPool(1, name="ciel-code")) as pool:
        yield pool


async def _run_code(
    arguments: dict[str, Any],
    ctx: ciel.Context,
    settings: CodeSettings,
    slots: Annotated[asyncio.Semaphore, ciel.Resource(_slots)],
    thread: Annotated[ThreadPool, ciel.Resource(_thread)],
) -> Any:
    code, limit = arguments["code"], settings.max_code_chars
    if len(code) > limit:
        raise ciel.ToolError(f"The script is over the limit of {limit:,} characters. Shorten it.")
    source = prepare(code) if len(code) <= _QUICK_CHARACTERS else await thread.run(prepare, code)
    if not source.written.strip():
        raise ciel.ToolError("The script is empty. Send Python source as `code`.")
    return await Script(source, _functions(await ctx.atools()), ctx, settings).run(slots)


def _functions(tools: Iterable[Tool]) -> Functions:
    """A script cannot call `run_code`, under whatever name it is offered."""
    return Functions(tool for tool in tools if tool.callable_ is not _run_code)


def _describe(tools: Iterable[Tool]) -> str:
    stubs, left_out = shown_stubs(_functions(tools).tools, _STUB_CHARACTERS, detailed=False)
    parts = [_DESCRIPTION, f"```python\n{stubs}\n```"] if stubs else [_DESCRIPTION]
    if left_out:
        more = f" and {len(left_out) - _MOST_NAMED} more" if len(left_out) > _MOST_NAMED else ""
        parts.append(f"You can also call: {', '.join(left_out[:_MOST_NAMED])}{more}.")
    return "\n".join(parts)


toolset = ciel.Toolset(
    "code",
    description="Run a Python script that calls the other tools.",
    settings=CodeSettings,
    tools=[
        Tool(
            ToolSpec("run_code", _DESCRIPTION, _PARAMETERS),
            _run_code,
            # The script's own deadline comes first, so that it can say which calls ran.
            timeout=MAX_TIMEOUT + 30,
            idempotent=True,
            only_calls_tools=True,
            describe=_describe,
        )
    ],
)

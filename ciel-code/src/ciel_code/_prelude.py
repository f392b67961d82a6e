"""The Python that runs in the worker before a script, and defines its functions.

Values cross as JSON text. That is several times quicker than Monty's own conversion, is bounded
in the worker, and gives a set the same order in every process. Nothing here is trusted: the
host checks each call again.
"""

from __future__ import annotations

from collections.abc import Iterable

from ciel_code._names import COMMON_MODULES, SEARCH
from ciel_code._source import Source

HOST_FUNCTION = "_ciel_host"
MAX_ARGUMENT_CHARACTERS = 2_000_000

# The built-ins are bound as defaults, since a script may well have a variable named `list`.
_SETUP = f"""
def _ciel_setup(len=len, list=list, str=str, repr=repr, type=type, isinstance=isinstance,
                hasattr=hasattr, getattr=getattr, sets=(set, frozenset)):
    import asyncio, json
    unawaited, kept = {{}}, [None]

    def plain(value):
        if isinstance(value, sets) or type(value).__name__.startswith(("dict_", "range", "deque")):
            return list(value)
        if hasattr(value, "isoformat"):
            return value.isoformat()
        if hasattr(value, "__dataclass_fields__"):
            return {{name: getattr(value, name) for name in value.__dataclass_fields__}}
        if type(value).__name__ == "coroutine":
            raise TypeError("A value is a call that was not awaited. Put await before that call.")
        return str(value)

    def function(name, is_async):
        async def send(text):
            unawaited[name] -= 1
            return json.loads(await {HOST_FUNCTION}(name, text))

        def call(*positional, **arguments):
            if name == "{SEARCH}" and len(positional) == 1:
                arguments["query"] = positional[0]
            elif positional:
                raise TypeError(name + "() takes keyword arguments only.")
            text = json.dumps(arguments, default=plain, ensure_ascii=False)
            if len(text) > {MAX_ARGUMENT_CHARACTERS}:
                raise ValueError("The arguments are over {MAX_ARGUMENT_CHARACTERS:,} characters.")
            unawaited[name] = unawaited.get(name, 0) + 1
            return send(text) if is_async else asyncio.run(send(text))
        return call

    async def gather(*awaitables, return_exceptions=False):
        async def settle(awaitable):
            try:
                return await awaitable
            except Exception as error:
                return error
        if return_exceptions:
            awaitables = [settle(awaitable) for awaitable in awaitables]
        return await asyncio.gather(*awaitables)

    def keep(value):
        kept[0] = value

    async def finish(room):
        value = kept[0]
        if type(value).__name__ == "coroutine":
            value = await value
        is_json = not isinstance(value, str)
        try:
            text = json.dumps(value, default=plain, ensure_ascii=False) if is_json else value
        except (TypeError, ValueError):
            text, is_json = repr(value), False
        forgotten = [name for name in unawaited if unawaited[name]]
        return json.dumps([text[:room], len(text), is_json, forgotten])

    return function, gather, keep, finish

_ciel_function, ciel_gather, ciel_keep, _ciel_finish = _ciel_setup()
ToolError = RuntimeError
"""


def prelude(source: Source, functions: Iterable[str]) -> str:
    lines = [_SETUP, *(f"import {module}" for module in _modules(source))]
    for name in [*functions, SEARCH]:
        lines.append(f"{name} = _ciel_function({name!r}, {source.is_async})")
    return "\n".join(lines)


def prelude_stubs(source: Source) -> str:
    """Return what the type checker must know of the prelude, apart from the tools."""
    lines = [
        "ToolError = RuntimeError",
        "def ciel_keep(value: Any) -> None: ...",
        "async def ciel_gather(*awaitables: Any, return_exceptions: bool = ...) -> list[Any]: ...",
        f"{'async def' if source.is_async else 'def'} {SEARCH}(query: str) -> str: ...",
    ]
    return "\n".join([*lines, *(f"import {module} as {module}" for module in _modules(source))])


def _modules(source: Source) -> list[str]:
    return [module for module in COMMON_MODULES if module in source.words]

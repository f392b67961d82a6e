"""Fuzz the argument reader, the result encoder or the config reader with atheris.

pip install atheris
python benchmarks/fuzz_core.py arguments -max_total_time=180

The targets are `arguments`, `encoder` and `config`. The docstring of each `fuzz_` function says
what must hold for every input.
"""

import asyncio
import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import json
import logging
import sys
import tempfile
import uuid
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import atheris
import pydantic

with atheris.instrument_imports(include=["ciel"]):
    import ciel
    from ciel.runtime import Tool, ToolSpec

SECRET = "s3cr3t-k3y"
RESULT_CHARS = 400
run = asyncio.new_event_loop().run_until_complete


class Node(pydantic.BaseModel):
    value: Any = None
    size: int = 0
    children: list["Node"] = []


@dataclasses.dataclass
class Pair:
    left: Any
    right: Any


class VaultSettings(ciel.WorkspaceSettings):
    key: pydantic.SecretStr = pydantic.SecretStr(SECRET)
    size: int = 1
    paths: tuple[Path, ...] = ()
    extra: dict[str, Any] | None = None


vault = ciel.Toolset("vault", settings=VaultSettings)


@vault.tool
async def typed(
    text: str = "",
    count: Annotated[int, pydantic.Field(ge=0)] = 0,
    ratio: float | None = None,
    flag: bool = False,
    mode: Literal["a", "b"] = "a",
    items: tuple[int | bool, ...] = (),
    node: Node | None = None,
    table: dict[str, list[float]] | None = None,
    when: datetime.datetime | datetime.timedelta | None = None,
    price: decimal.Decimal | None = None,
) -> str:
    """Take arguments of many types."""
    return text


@vault.tool
async def give(ctx: ciel.Context) -> Any:
    """Return the host's value."""
    return ctx.metadata["value"]


async def echo(arguments):
    return arguments


LOOSE = Tool(spec=ToolSpec("loose", parameters={"type": "object"}), callable_=echo)
SCHEMA = Tool(spec=ToolSpec("schema", parameters=typed.as_tool.spec.parameters), callable_=echo)
toolbox = ciel.Toolbox(
    tools=[LOOSE, SCHEMA], toolsets=[vault], config={"limits": {"result_chars": RESULT_CHARS}}
)


def check_result(result):
    """Whatever happened, a result is strict JSON in UTF-8, capped, and free of the secret."""
    json.dumps(result.to_dict(), ensure_ascii=False, allow_nan=False).encode()
    assert len(result.text) <= RESULT_CHARS
    assert SECRET not in result.text
    assert SECRET not in json.dumps(result.data)


def spell(data, words):
    """Bytes from 128 up stand for whole words, so that mutation gets past the first parser."""
    return "".join(chr(byte) if byte < 128 else words[byte % len(words)] for byte in data)


ARGUMENT_WORDS = [
    *(f'"{name}":' for name in [*SCHEMA.spec.parameters["properties"], *Node.model_fields]),
    *['{"node":{', '"children":[{', "}]", "}}", '"[1]"', '"{}"', r'"{\"size\":null}"', '"1"'],
    *["null", "true", "True", "None", "NaN", "-Infinity", "1e999", '"1e999999999"', "9" * 400],
    *["```json\n", "```", "\ufeff", "\ud800", r"\ud800", r"\u0000", "é", "😀", "[" * 40, "]" * 40],
    *['"2024-02-29T00:00:00Z"', '"P1D"', "1if", "0x", SECRET],
]


def fuzz_arguments(data):
    """Text is run or refused as invalid, quietly, and valid JSON arrives as it was sent."""
    text = spell(data, ARGUMENT_WORDS)
    for sent in (text, f"{{{text}}}"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [run(toolbox.acall(name, sent)) for name in ("typed", "schema", "loose")]
        assert not caught, caught[0]
        for result in results:
            check_result(result)
            assert result.error_kind in (None, "invalid_arguments"), result
            assert result.exception is None, result
        try:
            expected = json.loads(sent)
            json.dumps(expected, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            continue
        if isinstance(expected, dict) and results[-1].error is None:
            assert results[-1].output == expected


def refuse(*_):
    raise RuntimeError(SECRET)


Point = collections.namedtuple("Point", "x y")
Word = type("Word", (str,), {})
Count = type("Count", (int,), {})
Real = type("Real", (float,), {})
Touchy = type("Touchy", (), dict.fromkeys(["__str__", "__iter__", "__len__", "tolist"], refuse))
Colour = enum.Enum("Colour", {"RED": SECRET, "PAIR": (1, float("nan"))})
LEAVES = [
    *[None, True, 0, -1, 10**5000, 0.5, float("nan"), float("-inf"), 1j, Count(3), Real("inf")],
    *["", "1", "é😀", "\ud800", "x" * 500, SECRET, Word(SECRET), Word("\udc00"), b"\xff"],
    *[SECRET.encode(), memoryview(b"ab"), Path(SECRET), pydantic.SecretStr("x"), KeyError(SECRET)],
    *[decimal.Decimal("sNaN"), datetime.datetime.max, datetime.timedelta.min, uuid.UUID(int=0)],
    *[*Colour, Colour, Node, Pair, Point, object(), Touchy(), len, sys, range(3), ...],
    ciel.Media(b"png", "image/png"),
]
CONTAINERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: {a, b},
    lambda a, b: {a: b, b: a},
    lambda a, b: {"a": a, SECRET: b},
    lambda a, b: collections.OrderedDict(a=a, b=b).items(),
    lambda a, b: collections.deque([a, b]),
    lambda a, b: iter([a, b]),
    lambda a, b: map(refuse, [a, b]),
    lambda a, b: Node(value=a, children=[Node(value=b)]),
    lambda a, b: ciel.ToolResult(output=a, metadata={"b": b}),
    lambda a, b: ValueError(a, b),
    lambda a, b: list.append(a, [b, a]) or a,
    Pair,
    Point,
]


def fuzz_encoder(data):
    """Any value gives a result. Each byte pushes a leaf, or wraps the last two values."""
    stack = [None]
    for byte in data:
        if byte < 128:
            stack.append(LEAVES[byte % len(LEAVES)])
        elif len(stack) > 1:
            try:
                stack[-2:] = [CONTAINERS[byte % len(CONTAINERS)](*stack[-2:])]
            except (TypeError, ValueError):  # Unhashable, or no list.
                continue
    result = run(toolbox.acall("give", metadata={"value": stack[-1]}))
    # A returned iterator is still the tool's own work, so its error fails the call.
    assert result.error is None or isinstance(stack[-1], map), result
    check_result(result)


CONFIG_KEYS = [
    *["model", "model.name", "model.api_key", "model.options", "toolsets", "deny", "approval"],
    *["settings", "settings.vault", *(f"settings.vault.{k}" for k in VaultSettings.model_fields)],
    *["plugins", "limits", "limits.result_chars", "limits.calls_per_tenant", "tenants"],
]
CONFIG_TABLES = ["", "tenants.a.", "tenants.B.", 'tenants."*".']
CONFIG_VALUES = [
    *['["vault"]', '["give"]', '"local"', '""', "true", "1", "-1", "100", "nan", "1979-05-27"],
    *["{}", "[]", "[[1]]", "{a={b=1}}", '"data/{tenant_id}"', '"data/a"', '"data"', '"/"', '".."'],
    *['"{tenant_id}/.."', '["x{tenant_id}"]', '"~nobody-here"', r'"\u0000"', r'"C:\temp"', "“a”"],
    *['"${HOME}"', '"${NOT_SET}"', '"${"', "9" * 5000, "[" * 40 + "]" * 40, f'"{"x" * 5000}"'],
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
folder = tempfile.TemporaryDirectory()


def config_bytes(data):
    """Lines of real keys with any values, saved in some encoding, and perhaps spoilt."""
    source = atheris.FuzzedDataProvider(data)
    pick, lines = source.PickValueInList, [f'settings.vault.key = "{SECRET}"']
    for _ in range(source.ConsumeIntInRange(0, 5)):
        lines.append(f"{pick(CONFIG_TABLES)}{pick(CONFIG_KEYS)} = {pick(CONFIG_VALUES)}")
    saved = pick(["\n", "\r\n", "\r"]).join(lines).encode(pick(ENCODINGS))
    at = source.ConsumeIntInRange(0, len(saved))
    return saved[:at] + source.ConsumeBytes(pick([0, 0, 0, 1, 100])) + saved[at:]


def fuzz_config(data):
    """A file works, or is refused with one of Ciel's errors, which does not show the secret."""
    path = Path(folder.name, "ciel.toml")
    path.write_bytes(config_bytes(data))
    with clear_refusal(), ciel.Toolbox(toolsets=[vault], config=path) as configured:
        for tenant_id in configured.config.tenants or ["a"]:
            with clear_refusal():
                run(configured.acall("typed", tenant_id=tenant_id))
        configured.config.model  # noqa: B018


@contextlib.contextmanager
def clear_refusal():
    try:
        yield
    except ciel.CielError as error:
        assert SECRET.encode() not in str(error).encode(), error  # noqa: PT017


TARGETS = {"arguments": fuzz_arguments, "encoder": fuzz_encoder, "config": fuzz_config}


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"Usage: fuzz_core.py {'|'.join(TARGETS)} [libFuzzer options]")
    logging.disable()
    defaults = ["-max_total_time=180", "-max_len=120", "-timeout=10"]
    atheris.Setup([sys.argv[0], *defaults, *sys.argv[2:]], TARGETS[sys.argv[1]])
    atheris.Fuzz()


if __name__ == "__main__":
    main()

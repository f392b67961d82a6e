"""What the model is told of a mistake in its script: the line, the cause and the fix.

The type checker also objects to much code that runs well, such as a value that might be None,
or a function that Monty has and the checker does not know. Only the findings that are almost
surely mistakes stop a script.
"""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_monty import Frame, MontyRuntimeError, MontySyntaxError, MontyTypingError

from ciel.runtime import did_you_mean
from ciel_code._names import SEARCH, Functions
from ciel_code._source import Source
from ciel_code._stubs import shown_stubs

MODULES = (
    "asyncio, base64, bisect, collections, copy, csv, dataclasses, datetime, decimal, functools, "
    "hashlib, itertools, json, math, random, re, statistics, time"
)
_MOST_READ = 200
_MOST_SHOWN = 8
_ALWAYS_WRONG = (
    *("import-not-found", "unresolved-import", "unresolved-reference", "unused-awaitable"),
    *("missing-argument", "unknown-argument", "too-many-positional-arguments"),
    "missing-typed-dict-key",
)
_WRONG_SCALAR = re.compile(
    r"Expected `(?P<expected>.*)`, found `(?:Literal\[.*\]|(?P<plain>str|int|float|bool))`$"
)
_IMPORTS = {
    "collections": ("Counter", "OrderedDict", "defaultdict", "deque"),
    "dataclasses": ("dataclass",),
    "datetime": ("date", "timedelta", "timezone"),
    "decimal": ("Decimal",),
}
_FIXES = {
    r"Coroutine|not awaited|'coroutine'": "Put `await` before the call.",
    r"imported module|No module named": f"Tools need no import. The modules are: {MODULES}.",
    r"asyncio. has no": "asyncio has only gather, create_task, wait, sleep and run.",
    r"positional arguments to": "Tools take keyword arguments only.",
    r"RuntimeError. (?:object )?has no attribute": "Read a ToolError with str(error).",
    r"type object '\w+' has no attribute": "Call the method on a value, as in a lambda.",
    r"has no attribute `\w+`$": 'A tool\'s objects are dicts, so write row["name"].',
    r"cannot suspend in this": "Call the tool in a `for` loop or a list comprehension instead.",
    r"suspension limit": "The clock stands still, so count the tries of a loop that waits.",
    r"' object has no attribute '": "A tool's objects are dicts, and a method must be called.",
    r"yield expressions": "Build a list instead.",
    r"'del' statement": "Use pop() instead.",
    r"method decorators": "Use a plain method or function instead.",
    r"subclassing 'Exception'": "Raise a built-in exception instead.",
    r"Permission denied|not supported in this environment": (
        "A script has no files, network or environment. Use a tool."
    ),
}


async def type_errors(
    report: MontyTypingError,
    source: Source,
    functions: Functions,
    works: Callable[[str], Awaitable[bool]],
) -> str:
    """Return the mistakes in a report of the type checker, or "" if it names none."""
    findings = []
    exists: dict[str, bool] = {}
    records = report.display().split("\n", _MOST_READ)[:_MOST_READ]
    for finding in map(json.loads, filter(None, records)):
        if not _is_mistake(finding["code"], finding["message"], source):
            continue
        probe = _probe_for(finding["message"], functions)
        if probe and probe not in exists:
            exists[probe] = await works(probe)
        if not (probe and exists[probe]):
            findings.append(finding)
    lines, involved = [], {}
    for finding in findings[:_MOST_SHOWN]:
        number, message = finding["location"]["row"], finding["message"][:400]
        fix = _fix(message)
        if undefined := re.match(r"Name `(\w+)` used when not defined", message):
            fix = advice_on_name(undefined[1], functions)
        lines.append(f"Line {number}: {source.line(number)}\n  {_sentence(message)}{fix}")
        for name in re.findall(r"\w+", source.line(number) + fix):
            if name in functions.tools:
                involved[name] = functions.tools[name]
    if len(findings) > _MOST_SHOWN:
        lines.append(f"There are {len(findings) - _MOST_SHOWN} more.")
    stubs, _ = shown_stubs(involved, 3000, detailed=False)
    return "\n".join([*lines, stubs]).strip()


def runtime_error(error: MontyRuntimeError | MontySyntaxError, source: Source) -> str:
    """Return an exception with the lines of the script that led to it."""
    numbers = [frame.line for frame in error.traceback() if _is_in_script(frame)]
    lines = [f"Line {number}: {source.line(number)}" for number in dict.fromkeys(numbers[-4:])]
    message = error.display("type-msg")
    message = message if len(message) <= 2000 else f"{message[:2000]} [cut]"
    if re.match(r"RuntimeError: \w+ failed \(", message):
        return "\n".join([*lines, f"  {message.replace('RuntimeError', 'ToolError', 1)}"])
    fix = _fix(message)
    return "\n".join([*lines, f"  {_sentence(message)}{fix}" if fix else f"  {message}"])


def advice_on_name(name: str, functions: Functions) -> str:
    if name in functions.tools:
        return " A variable of the same name hides that tool. Rename the variable."
    if name in functions.ambiguous:
        return f" Several tools have that name. Write {' or '.join(functions.ambiguous[name])}."
    if name == "datetime":
        return " Add `import datetime`, or `from datetime import datetime`."
    for module, members in _IMPORTS.items():
        if name in members:
            return f" Add `from {module} import {name}`."
    if name in MODULES.split(", "):
        return f" Add `import {name}`."
    if name in ("true", "false", "null"):
        return " Python writes True, False and None."
    hint = did_you_mean(name, functions.tools)
    return hint or f" Nothing is kept from earlier scripts. {SEARCH}(query) searches the tools."


def _is_in_script(frame: Frame) -> bool:
    """The prelude is a session's first input, and `<string>` is the text of an `eval`."""
    is_elsewhere = frame.filename in ("<python-input-0>", "<string>")
    return not is_elsewhere and "_ciel_finish" not in (frame.source_line or "")


def _probe_for(message: str, functions: Functions) -> str | None:
    """Return statements that run only if Monty has what the checker cannot find."""
    if found := re.match(r"Name `(\w+)` used when not defined", message):
        return None if found[1] in functions.tools else found[1]
    if found := re.match(r"Module `([\w.]+)` has no member `(\w+)`", message):
        return f"from {found[1]} import {found[2]}"
    if found := re.match(r"Cannot resolve imported module `(\w[\w.]*)`", message):
        return f"import {found[1]}"
    return None


def _sentence(message: str) -> str:
    return message if message.endswith((".", "?")) else f"{message}."


def _fix(message: str) -> str:
    return next((f" {fix}" for sign, fix in _FIXES.items() if re.search(sign, message)), "")


def _is_mistake(rule: Any, message: str, source: Source) -> bool:
    if rule in _ALWAYS_WRONG:
        return True
    if rule == "invalid-syntax":
        return "`return` statement outside" not in message
    if "`CoroutineType[" in message:
        return rule in ("not-subscriptable", "not-iterable", "unsupported-operator") or bool(
            re.search(r"(?:Object of type|found) `CoroutineType\[", message)
        )
    if rule == "unresolved-attribute":
        owner = re.match(r"Object of type `(\w+)`", message)
        is_own_class = owner is not None and f"class {owner[1]}" in source.written
        return not (is_own_class or " in union " in message or message.startswith("Unresolved"))
    if rule == "invalid-key" and (key := re.match(r'Unknown key "(.*?)" for', message)):
        # A script may add a key of its own to a row, and a tool may not declare an optional one.
        quoted = rf"""["']{re.escape(key[1])}["']"""
        added = rf"{quoted}(?:\]\s*=(?!=)| in )|(?:setdefault|get)\({quoted}|\.update\("
        return not re.search(added, source.written)
    if rule == "invalid-argument-type" and (types := _WRONG_SCALAR.search(message)):
        return not (types["plain"] and "Literal" in types["expected"])
    return False

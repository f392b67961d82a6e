"""What the model is told of a mistake in its script: the line, the cause and the fix.

The type checker also objects to much code that runs well, such as `max(d, key=d.get)` or a
value that might be None. Only the findings that are almost surely mistakes stop a script.
"""

from __future__ import annotations

import json
import re
from typing import Any

from pydantic_monty import MontyRuntimeError, MontySyntaxError

from ciel.runtime import did_you_mean
from ciel_code._names import SEARCH, Functions
from ciel_code._source import Source
from ciel_code._stubs import shown_stubs

MODULES = (
    "asyncio, base64, bisect, collections, copy, csv, dataclasses, datetime, decimal, functools, "
    "hashlib, itertools, json, math, random, re, statistics, time"
)
_SCRIPT_FILE = "<python-input-1>"  # The prelude is the first input of a session.
_MOST_SHOWN = 8
_ALWAYS_WRONG = (
    *("import-not-found", "unresolved-import", "unresolved-reference", "unused-awaitable"),
    *("missing-argument", "unknown-argument", "too-many-positional-arguments"),
    "missing-typed-dict-key",
)
_WRONG_SCALAR = re.compile(
    r"Expected `(?P<expected>.*)`, found `(?:Literal\[.*\]|(?P<plain>str|int|float|bool))`$"
)
_FIXES = {
    r"Coroutine|not awaited|'coroutine'": "Put `await` before the call.",
    r"imported module|No module named": f"Tools need no import. The modules are: {MODULES}.",
    r"asyncio. has no": "asyncio has only gather, create_task, wait, sleep and run.",
    r"positional arguments to": "Tools take keyword arguments only.",
    r"has no attribute `\w+`$": 'A tool\'s objects are dicts, so write row["name"].',
    r"cannot suspend in this": "Call the tool in a `for` loop or a list comprehension instead.",
    r"yield expressions": "Build a list instead.",
    r"subclassing 'Exception'": "Raise a built-in exception instead.",
    r"Permission denied|not supported in this environment": (
        "A script has no files, network or environment. Use a tool."
    ),
}


def type_errors(report: str, source: Source, functions: Functions) -> str:
    """Return the mistakes in a report of the type checker, or "" if it names none."""
    findings = [f for f in json.loads(report) if _is_mistake(f["code"], f["message"], source)]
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
    numbers = [frame.line for frame in error.traceback() if frame.filename == _SCRIPT_FILE]
    lines = [f"Line {number}: {source.line(number)}" for number in dict.fromkeys(numbers[-4:])]
    message = error.display("type-msg")
    message = message if len(message) <= 2000 else f"{message[:2000]} [cut]"
    if re.match(r"RuntimeError: \w+ failed \(", message):
        return "\n".join([*lines, f"  {message.replace('RuntimeError', 'ToolError', 1)}"])
    fix = _fix(message)
    return "\n".join([*lines, f"  {_sentence(message)}{fix}" if fix else f"  {message}"])


def advice_on_name(name: str, functions: Functions) -> str:
    if name in functions.ambiguous:
        return f" Several tools have that name. Write {' or '.join(functions.ambiguous[name])}."
    if name in MODULES.split(", "):
        return f" Add `import {name}`."
    if name in ("true", "false", "null"):
        return " Python writes True, False and None."
    hint = did_you_mean(name, functions.tools)
    return hint or f" Nothing is kept from earlier scripts. {SEARCH}(query) searches the tools."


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
        return " in union " not in message and not message.startswith("Unresolved attribute")
    if rule == "invalid-key" and (key := re.match(r'Unknown key "(.*?)" for', message)):
        # A script may add a key of its own to a row, and a tool may not declare an optional one.
        quoted = rf"""["']{re.escape(key[1])}["']"""
        added = rf"{quoted}(?:\]\s*=(?!=)| in )|(?:setdefault|get)\({quoted}|\.update\("
        return not re.search(added, source.written)
    if rule == "invalid-argument-type" and (types := _WRONG_SCALAR.search(message)):
        return not (types["plain"] and "Literal" in types["expected"])
    return False

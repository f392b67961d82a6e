"""Writes docs/api.md from the code. Run it after adding a public name."""

import importlib.metadata
import inspect
import re
import typing

import click
import pydantic

from ciel import ToolFunction
from ciel.runtime import installed
from support import ROOT

MODULES = [
    *("ciel", "ciel.events", "ciel.providers", "ciel.runtime", "ciel.runtime.tools"),
    *("ciel.runtime.tools_builtins", "ciel.testing", "ciel_models", "ciel_file", "ciel_http"),
    *("ciel_shell", "ciel_builtins", "ciel_cli", "ciel_bridges", "ciel_ledger", "ciel_temporal"),
]
NOT_BUILT_BY_USERS = ("Call", "RunState", "Steps", "ToolFunction")
HEADING = """\
# API reference

Every public name. Each keeps working in all later releases; whatever is not here is private.
This page is generated from the code, whose docstrings and type hints say more.
"""


def signature(function):
    """Without hints, which each Python prints in its own way."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return ""
    shown = []
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD and "Unpack" in str(parameter.annotation):
            source = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
            hint = parameter.annotation
            hint = eval(hint, source.__globals__) if isinstance(hint, str) else hint
            for name in typing.get_args(hint)[0].__annotations__:
                shown.append(inspect.Parameter(name, parameter.KEYWORD_ONLY, default=...))
        elif parameter.name != "self":
            default = parameter.default
            is_plain = default in (parameter.empty, None, ()) or type(default) in (
                int,
                float,
                str,
                bool,
            )
            shown.append(
                parameter.replace(annotation=parameter.empty, default=default if is_plain else ...)
            )
    return str(inspect.Signature(shown)).replace("Ellipsis", "…")


def line(name, value, indent=""):
    is_described = inspect.isclass(value) or inspect.isroutine(value)
    is_described |= isinstance(value, property | ToolFunction)
    summary = " ".join(((is_described and value.__doc__) or "").strip().split("\n\n")[0].split())
    is_model = inspect.isclass(value) and issubclass(value, pydantic.BaseModel)
    is_protocol = getattr(value, "_is_protocol", False) or name in NOT_BUILT_BY_USERS
    call = (
        signature(value)
        if is_described and callable(value) and not (is_model or is_protocol)
        else ""
    )
    prefix = "async " if inspect.iscoroutinefunction(value) else ""
    return f"{indent}- `{prefix}{name}{call}`" + (f": {summary}" if summary else "")


def members(kind):
    if issubclass(kind, pydantic.BaseModel):
        fields = list(kind.model_fields)
    else:
        fields = [field.name for field in getattr(kind, "__attrs_attrs__", ())]
        if inspect.isfunction(kind.__init__) and not fields:
            fields = re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", source_of(kind.__init__))
    if fields := [name for name in dict.fromkeys(fields) if not name.startswith("_")]:
        yield "  - Fields: " + ", ".join(f"`{name}`" for name in fields)
    for name, value in list(vars(kind).items()):
        value = getattr(value, "__func__", value)
        is_member = inspect.isfunction(value) or isinstance(value, property)
        if is_member and not name.startswith(("_", "ciel_", "model_")):
            yield line(name, value if isinstance(value, property) else getattr(kind, name), "  ")


def source_of(function):
    return inspect.getsource(function) if function.__module__.startswith("ciel") else ""


def commands(name, command):
    if isinstance(command, click.Group):
        for inner in sorted(command.commands):
            yield from commands(f"{name} {inner}", command.commands[inner])
    else:
        words = [
            p.opts[-1] if isinstance(p, click.Option) else p.name.upper() for p in command.params
        ]
        yield f"- `{' '.join([name, *words])}`"


def listing():
    lines, homes = [HEADING], {}
    for module in map(importlib.import_module, MODULES):
        lines.append(f"## {module.__name__}\n")
        for name in module.__all__:
            value = getattr(module, name)
            home = homes.setdefault((name, id(value)), module.__name__)
            if home != module.__name__:
                lines.append(f"- `{name}`: see `{home}`.")
                continue
            lines.append(line(name, value))
            if inspect.isclass(value):
                lines.extend(members(value))
        lines.append("")
    lines.append("## Commands\n")
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="ciel")
    program = script.load()
    context = click.Context(program)
    for name in sorted([*program.commands, *(added.name for added in installed("ciel.commands"))]):
        lines.extend(commands(f"ciel {name}", program.get_command(context, name)))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (ROOT / "docs" / "api.md").write_text(listing(), "utf-8")

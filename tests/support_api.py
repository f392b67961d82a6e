"""Finds the public names, hooks and commands in the code that is imported."""

import dataclasses
import functools
import importlib.metadata
import inspect
import pkgutil
import re
import typing

import click
import pydantic

import ciel
from ciel.runtime import installed

MODULES = [
    *(
        "ciel",
        "ciel.documents",
        "ciel.events",
        "ciel.providers",
        "ciel.runtime",
        "ciel.runtime.tools",
    ),
    *("ciel.runtime.tools_builtins", "ciel.testing", "ciel_models", "ciel_file", "ciel_http"),
    *("ciel_shell", "ciel_builtins", "ciel_cli", "ciel_bridges", "ciel_ledger", "ciel_temporal"),
    *("ciel_bridges.serving", "ciel_server", "ciel_openapi", "ciel_sandbox", "ciel_code"),
]
NOT_BUILT_BY_USERS = ("Call", "RunState", "Steps", "ToolFunction")


@functools.cache
def public_names():
    """Each public value by its full name. A value may have several."""
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def is_public(value):
    return any(value is other for other in public_names().values())


def is_ours(value):
    return (value.__module__ or "").startswith("ciel")


def parameters(function):
    """A caller's parameters. An `Unpack` gives keywords whose default is `...`."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        hint = parameter.annotation
        is_unpacked = "Unpack" in str(typing.get_origin(hint) or hint)
        if parameter.kind is parameter.VAR_KEYWORD and is_unpacked:
            source = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
            hint = eval(hint, source.__globals__) if isinstance(hint, str) else hint
            (options,) = typing.get_args(hint)
            for name in options.__annotations__:
                default = parameter.empty if name in options.__required_keys__ else ...
                found.append(inspect.Parameter(name, parameter.KEYWORD_ONLY, default=default))
        elif parameter.name != "self" and not parameter.name.startswith("_"):
            found.append(parameter)
    return found


def fields(kind):
    if issubclass(kind, pydantic.BaseModel):
        names = list(kind.model_fields)
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__]
    else:
        # A function's source is found through its code, whatever `__module__` says.
        inits = [vars(base).get("__init__") for base in kind.__mro__ if is_ours(base)]
        source = "".join(inspect.getsource(init.__code__) for init in inits if is_written(init))
        names = re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", source)
        names += inspect.get_annotations(kind)
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def is_written(function):
    """Whether it is one of our functions, and has its source in a file."""
    is_function = inspect.isfunction(function) and is_ours(function)
    return is_function and not function.__code__.co_filename.startswith("<")


def defined_by(kind):
    """The methods and properties in a class's own body. A cached property comes as a plain one."""
    for name, value in list(vars(kind).items()):
        if isinstance(value, functools.cached_property):
            yield name, property(value.func)
        elif isinstance(value, property) or inspect.isfunction(getattr(value, "__func__", value)):
            yield name, value
    # In a class with slots, attrs moves the cached properties into a `__getattr__` of its own.
    if lookup := vars(kind).get("__getattr__"):
        moved = inspect.signature(lookup).parameters.get("cached_properties")
        for name, function in moved.default.items() if moved else ():
            yield name, property(function)


def methods_and_properties(kind):
    """Each name with the class that defines it and its value there, inherited ones included."""
    found = {}
    for base in filter(is_ours, kind.__mro__):
        for name, value in defined_by(base):
            if not name.startswith(("ciel_", "model_")):
                found.setdefault(name, (base, value))
    return found


def hooks():
    """The functions that pluggy has marked as hook specifications, wherever the core has them."""
    found = {}
    for about in pkgutil.walk_packages(ciel.__path__, "ciel."):
        values = list(vars(importlib.import_module(about.name)).values())
        classes = [value for value in values if inspect.isclass(value) and is_ours(value)]
        for value in [*values, *(inner for kind in classes for inner in vars(kind).values())]:
            if inspect.isfunction(value) and hasattr(value, "ciel_spec"):
                found[value.__name__] = value
    return dict(sorted(found.items()))


def program():
    """The `ciel` program, and each of its commands by name."""
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="ciel")
    main = script.load()
    context = click.Context(main)
    names = sorted([*main.commands, *(added.name for added in installed("ciel.commands"))])
    return main, {name: main.get_command(context, name) for name in names}

"""Reading a table of the config into a model, with errors that never quote a value."""

import difflib
from collections.abc import Callable
from typing import Any, TypeVar

import pydantic

T = TypeVar("T", bound="Table")

Blame = Callable[..., Exception]
"""`blame(problem, *keys)` makes the error for a value, and names where it was written."""


class Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


def read(model: type[T], written: Any, blame: Blame) -> T:
    try:
        return model.model_validate(written)
    except pydantic.ValidationError as failure:
        errors = failure.errors()
    # A misspelt key explains the missing one, so it goes first.
    error = next((each for each in errors if each["type"] == "extra_forbidden"), errors[0])
    keys = [str(key) for key in error["loc"]]
    problem = _PROBLEMS.get(error["type"], error["msg"].removeprefix("Value error, "))
    if error["type"] == "extra_forbidden":
        problem = f"unknown key. {suggestion(keys[-1], list(model.model_fields))}"
    raise blame(problem, *keys)


def suggestion(name: str, known: list[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."


_PROBLEMS = {
    "missing": "missing. Set it.",
    "model_type": "expected a table.",
    "dict_type": "expected a table.",
    "list_type": 'expected a list, such as ["one", "two"].',
    "string_type": "expected text.",
}

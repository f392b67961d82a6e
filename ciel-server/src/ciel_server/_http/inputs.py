"""Reading and validating what a request says."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import pydantic
import pydantic_core
from starlette.requests import Request

from ciel_server._refusals import Refusal

Model = TypeVar("Model", bound=pydantic.BaseModel)

BODY_SECONDS = 60
LONGEST_ID = 128
_PROBLEMS_SHOWN = 3

# An id goes into URLs, where "." and ".." would be read as steps of the path.
ID_PATTERN = r"^\.*[A-Za-z0-9_:@-][A-Za-z0-9_.:@-]*$"
Id = Annotated[str, pydantic.Field(pattern=ID_PATTERN, max_length=LONGEST_ID)]
# PostgreSQL cannot compare or store a NUL character.
Name = Annotated[str, pydantic.Field(pattern=r"^[^\x00]+$", max_length=512)]
Reason = Annotated[str, pydantic.Field(pattern=r"^[^\x00]*$", max_length=2000)]


class Input(pydantic.BaseModel):
    """A body or a query of the JSON API, in which an unknown field is a mistake."""

    model_config = pydantic.ConfigDict(extra="forbid", use_attribute_docstrings=True)


async def read_json(
    request: Request, limit: int, count: Callable[[int], None] | None = None
) -> Any:
    """`count` hears the size of each piece of the body, and may refuse it."""
    too_large = Refusal(413, f"A body may have {limit:,} bytes at most here.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
                if count:
                    count(len(chunk))
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    try:
        return pydantic_core.from_json(body or b"{}", allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.") from None


def validate(model: type[Model], data: Any) -> Model:
    try:
        return model.model_validate(data)
    except pydantic.ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)[:_PROBLEMS_SHOWN]
        raise Refusal(422, " ".join(map(_describe, problems))) from None


def _describe(problem: pydantic_core.ErrorDetails) -> str:
    place = ".".join(map(str, problem["loc"]))[:100] or "The body"
    if problem.get("ctx", {}).get("pattern") == ID_PATTERN:
        return f"{place}: An id consists of letters, digits and the characters _ . : @ -"
    return f"{place}: {problem['msg'].removeprefix('Value error, ')[:300].rstrip('.')}."

"""The table `[temporal]`. This module is also the plugin of that name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Annotated

import pydantic

import ciel
from ciel.runtime import Config

Name = Annotated[str, pydantic.StringConstraints(pattern=r"^\S+$", max_length=200)]
Seconds = Annotated[float, pydantic.Field(le=3600)]


class Settings(ciel.Settings):
    """What clients and workers agree on. `queues` maps a toolset's name to its task queue."""

    address: Name = "localhost:7233"
    namespace: Name = "default"
    api_key: pydantic.SecretStr | None = None
    tls: bool | None = None
    task_queue: Name = "ciel"
    queues: dict[str, Name] = pydantic.Field(default_factory=dict)
    attempts: int = pydantic.Field(default=10, ge=1, le=1000)
    concurrency: int = pydantic.Field(default=100, ge=1, le=10_000)
    heartbeat_seconds: Seconds = pydantic.Field(default=30, ge=1)
    poll_seconds: Seconds = pydantic.Field(default=10, ge=1)
    shutdown_seconds: Seconds = pydantic.Field(default=60, ge=0)

    @classmethod
    def of(cls, agent: ciel.Agent) -> Settings:
        if not isinstance(agent, ciel.Agent):
            raise TypeError(f"Expected a ciel.Agent, not {type(agent).__name__}.")
        return cls.read(agent.toolbox.config)

    @classmethod
    def read(cls, config: Config) -> Settings:
        table = config.section("temporal")
        try:
            return cls.model_validate(table)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
        keys = [str(key) for key in fault["loc"]]
        problem = f"{fault['msg']}."
        if fault["type"] == "extra_forbidden":
            problem = f"unknown key.{suggestion(keys[0], cls.model_fields)}"
        elif fault["type"] == "string_pattern_mismatch":
            problem = "expected text that is not empty and has no spaces."
        elif fault["type"] in ("dict_type", "model_type"):
            problem = "expected a table."
        raise config.error(problem, "temporal", *keys)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that names the nearest known name or all of them."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return f" Did you mean {nearest[0]!r}?"
    return f" Choose from: {', '.join(names)}." if names else ""


@ciel.hookimpl
def ciel_configure(config: Config) -> None:
    """Find a mistake in the table when the toolbox is built."""
    Settings.read(config)

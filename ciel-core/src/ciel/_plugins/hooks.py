"""Every hook that a plugin can answer with `@ciel.hookimpl`.

Hooks run once, when a toolbox is built, and return what will do the work. A hook may leave out
arguments that it does not need. The functions that hooks return may be sync or async.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pluggy
import pydantic

from ciel._config.config import Config
from ciel._tools.tool import Toolset
from ciel._values.provider import ChatProvider

hookspec = pluggy.HookspecMarker("ciel")


@hookspec
def ciel_configure(config: Config) -> object:
    """Return a further plugin, built from the config. Its `close()` runs with the toolbox's."""


@hookspec
def ciel_toolsets(config: Config) -> Iterable[Toolset] | None:
    """Return toolsets."""


@hookspec
def ciel_tenant_source(config: Config) -> Callable[[str], Any] | None:
    """Return `source(tenant_id)`, which gives a table like `[tenants.ID]`, or None.

    A tenant under `[tenants]` comes first, then the sources in order, and then `[tenants."*"]`. A
    sync source runs in a thread. If it raises or takes over 30 s, the call raises.
    """


@hookspec
def ciel_tenant_tables(config: Config) -> Mapping[str, type[pydantic.BaseModel]] | None:
    """Return the keys that the plugin owns in a tenant's table, each with its model."""


@hookspec
def ciel_tenant_toolsets(config: Config) -> Mapping[str, Callable[[str], Toolset]] | None:
    """Return `{KEY: build}`. `build(NAME)` gives the toolset whose settings are `KEY.NAME`."""


@hookspec
def ciel_isolated_toolset(name: str, config: Config) -> Toolset | None:
    """Return a toolset that runs the installed one of that name in a sandbox."""


@hookspec
def ciel_connection_source(config: Config) -> Callable[..., Any] | None:
    """Return `source(request)`, which gives the access token for a `TokenRequest`, or None."""


@hookspec
def ciel_known_targets(config: Config) -> Callable[..., Any] | None:
    """Return `known(ctx)`, which gives more patterns like those of `known` in `[guard]`."""


@hookspec
def ciel_model_middleware(config: Config) -> Callable[..., Any] | None:
    """Return `async middleware(request, ctx, proceed)`, which wraps every model request.

    `request.replace` changes that request, and not the run's history. The agent's own retries
    happen inside `proceed`, and an exception from the middleware ends the run. A full name such as
    `"anthropic:NAME"` goes to that vendor, unless the agent has a fixed `provider`.
    """


@hookspec
def ciel_middleware(config: Config) -> Callable[..., Any] | None:
    """Return `async middleware(call, proceed)`, which wraps every valid call.

    `proceed` runs at most once. Changed arguments are validated again, and approval sees those. If
    middleware raises or returns None before `proceed`, the call is `denied`, and only a
    `ToolError`'s message reaches the model. A stored result passes through the middleware again
    when it is replayed. The same middleware cannot change it a second time, but can withhold it
    with a `ToolError`.
    """


@hookspec
def ciel_observer(config: Config) -> Callable[..., Any] | None:
    """Return `observer(call, result)`, which sees every call, refused ones too."""


@hookspec
def ciel_ranker(config: Config) -> Callable[..., Any] | None:
    """Return `ranker(query, specs, limit)`, which gives the names of the best tools."""


@hookspec
def ciel_call_journal(config: Config) -> object:
    """Return a `ciel.runtime.CallJournal`."""


@hookspec
def ciel_run_store(config: Config) -> object:
    """Return a `ciel.runtime.RunStore`."""


@hookspec
def ciel_conversation_store(config: Config) -> object:
    """Return a `ciel.runtime.ConversationStore`."""


@hookspec
def ciel_usage_meter(config: Config) -> object:
    """Return a `ciel.runtime.UsageMeter`."""


@hookspec
def ciel_provider(
    scheme: str, model: str | None, api_key: str | None, base_url: str | None
) -> ChatProvider | None:
    """Return the provider for `model="scheme:model"`. An `api_key` of "" means to send none."""


@hookspec
def ciel_token_verifier(config: Config) -> Callable[[str], Any] | None:
    """Return `verifier(token)`, which gives the `Caller` of a bearer token, or None."""


@hookspec
def ciel_commands() -> Iterable[Any] | None:
    """Return click commands for the `ciel` program."""

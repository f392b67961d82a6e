"""Filling the parameters that the host provides, for a tool, a resource or `discover`."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
from collections.abc import AsyncIterator, Mapping
from typing import Any

from ciel._aio.pool import ResourcePool, lease_from
from ciel._aio.slots import Held, Slots, call_in_slots
from ciel._aio.tasks import deadline, must_propagate
from ciel._calls.connections import NoToken, Tokens, TokenSources, sign_in_tool
from ciel._calls.scope import Scope
from ciel._tenants.discovery import Listing, ToolList
from ciel._tenants.tenant import Tenant
from ciel._tools.injection import Injection, Resource, needs_of
from ciel._tools.tool import Toolset, adopt, binding_of, connections_to_list, discovery_needs
from ciel._values.connections import Connection
from ciel._values.context import Context, copy_as, without
from ciel._values.errors import DefinitionError, TokenRejected, ToolError, describe

DISCOVERY_SECONDS = 300
_DISCOVERY_THREADS = 4  # This many stuck attempts may hold a thread, per tenant and toolset.
_RESOURCE_THREADS = 32  # This many may open, and as many close, the resources of one tenant.
_LONGEST_FAULT = 4000


class Injector:
    """Supplies contexts and settings, and lends out the resources of each tenant and user."""

    def __init__(self, token_sources: TokenSources) -> None:
        self._token_sources = token_sources
        self.pool = ResourcePool()
        self._discovery_threads = Slots(_DISCOVERY_THREADS)
        self._resource_threads = Slots(_RESOURCE_THREADS)

    async def fill(
        self,
        injections: dict[str, Injection],
        scope: Scope,
        owner: Toolset | None,
        context: Context,
        leases: contextlib.AsyncExitStack,
        tokens: Mapping[Connection, str],
    ) -> dict[str, Any]:
        """Return a value for each parameter. Resources stay open until `leases` closes."""
        values: dict[str, Any] = {}
        for name, wanted in injections.items():
            if wanted is Context:
                values[name] = context
            elif isinstance(wanted, Resource):
                values[name] = await self._lease(wanted, scope, owner, leases)
            elif isinstance(wanted, Connection):
                values[name] = tokens[wanted]
            elif issubclass(wanted, Context):
                values[name] = copy_as(wanted, context)
            else:
                values[name] = scope.tenant.settings(owner)
        return values

    async def list_tools(self, tenant: Tenant, toolset: Toolset) -> Listing:
        """Run a toolset's `discover` for a tenant. A failure becomes the listing's fault."""
        is_per_user = bool(connections_to_list(toolset))
        scope = Scope(tenant, tenant.user, tenant.roles) if is_per_user else Scope(tenant)
        try:
            late = f"It did not list its tools within {DISCOVERY_SECONDS} s."
            async with deadline(DISCOVERY_SECONDS, late):
                found = await self._discover_with_tokens(scope, toolset)
        except NoToken:  # The user may sign in at any moment, so the sources are asked each time.
            signed_out = (sign_in_tool(toolset),)
            return Listing(signed_out, None, lambda: True, is_complete=False, needs_sign_in=True)
        except BaseException as error:
            if must_propagate(error):
                raise
            return Listing(None, scope.mask(describe(error))[:_LONGEST_FAULT])
        found = found if isinstance(found, ToolList) else ToolList(found)
        tools, problems = [], list(found.faults)
        for given in found:
            try:
                tool = adopt(toolset, given)
                if toolset in tenant.own.settings and binding_of(tool).connections:
                    raise DefinitionError("A tenant's own toolset cannot use a connection.")
                tools.append(tool)
            except DefinitionError as error:
                problems.append(f"A tool is left out. {error}")
        fault = scope.mask(" ".join(problems))[:_LONGEST_FAULT] or None
        is_complete = found.is_complete and not is_per_user  # Another user may have other tools.
        return Listing(tuple(tools), fault, found.is_outdated, is_complete)

    def evict(self, tenant_id: str | None) -> None:
        self.pool.evict(lambda key: key[0] == tenant_id)

    async def _discover_with_tokens(self, scope: Scope, toolset: Toolset) -> list[Any]:
        if not (connections := connections_to_list(toolset)):
            return await self._discover(scope, toolset, {})
        fetch = functools.partial(self._token_sources.fetch, connections, scope, scope.context())
        tokens = await fetch({}, None)
        try:
            return await self._discover(scope, toolset, tokens)
        except TokenRejected as rejection:
            return await self._discover(scope, toolset, await fetch(tokens, rejection))

    async def _discover(self, scope: Scope, toolset: Toolset, tokens: Tokens) -> list[Any]:
        assert toolset.discover
        async with contextlib.AsyncExitStack() as leases:
            context = without(scope.context(), "deps", *(() if tokens else ("user", "roles")))
            needs = discovery_needs(toolset)
            values = await self.fill(needs, scope, toolset, context, leases, tokens)
            discover = functools.partial(toolset.discover, **values)
            slots = [(self._discovery_threads, (scope.tenant.id, toolset))]
            found: list[Any] = await call_in_slots(discover, slots=slots)
            if not isinstance(found, list):  # The body of a sync generator may block too.
                found = await call_in_slots(list, found, slots=slots)
            return found

    async def _lease(
        self,
        resource: Resource,
        scope: Scope,
        owner: Toolset | None,
        leases: contextlib.AsyncExitStack,
    ) -> Any:
        # A resource outlives the call, so it gets a scope that knows only whom it serves.
        if resource.per == "tenant":
            own = Scope(scope.tenant)
        elif scope.user:
            own = Scope(scope.tenant, scope.user, scope.roles)
        else:
            raise ToolError(
                "This tool acts for a user, but the call names none. Pass user= or --user."
            )
        lease = lease_from(
            self.pool,
            (own.tenant.id, own.user, owner, resource.factory),
            functools.partial(self._open, resource, own, owner),
            version=(own.tenant.settings(owner), own.roles),
            any_loop=resource.any_loop,
        )
        value, opened_by = await leases.enter_async_context(lease)
        for secret in opened_by.added_secrets():  # The tenant may have forgotten an old one.
            scope.add_secret(secret)
        return value

    @contextlib.asynccontextmanager
    async def _open(
        self, resource: Resource, scope: Scope, owner: Toolset | None
    ) -> AsyncIterator[tuple[Any, Scope]]:
        unknown = ("deps",) if resource.per == "user" else ("user", "roles", "deps")
        context = without(scope.context(), *unknown)
        opening = [(self._resource_threads, (scope.tenant.id, "open"))]
        closing = [(self._resource_threads, (scope.tenant.id, "close"))]
        async with contextlib.AsyncExitStack() as stack:
            values = await self.fill(needs_of(resource), scope, owner, context, stack, {})
            if inspect.isasyncgenfunction(resource.factory):
                opened = resource.factory(**values)
            else:
                factory = functools.partial(resource.factory, **values)
                opened = await call_in_slots(factory, slots=opening)
            yield await _enter(opened, stack, opening, closing), scope


async def _enter(
    opened: Any, stack: contextlib.AsyncExitStack, opening: Held, closing: Held
) -> Any:
    """Step into a generator, bare or under `contextmanager`. Any other value is the resource."""
    manager = as_context_manager(opened)
    if isinstance(manager, contextlib.AsyncContextDecorator):
        return await stack.enter_async_context(manager)  # type: ignore[arg-type]
    if isinstance(manager, contextlib.ContextDecorator):
        return await enter_in_thread(manager, stack, opening, closing)
    return opened


def as_context_manager(value: Any) -> Any:
    """Wrap a generator, sync or async, as a context manager. Return any other value as it is."""
    if inspect.isasyncgen(value):
        return contextlib.asynccontextmanager(lambda: value)()
    if inspect.isgenerator(value):
        return contextlib.contextmanager(lambda: value)()
    return value


async def enter_in_thread(
    manager: Any, stack: contextlib.AsyncExitStack, opening: Held, closing: Held
) -> Any:
    """Enter a sync context manager in a thread. The stack exits it in one, without an exception."""
    variables = contextvars.copy_context()  # On exit, it may reset a variable that it has set.
    value = await call_in_slots(variables.run, manager.__enter__, slots=opening)
    leave = functools.partial(variables.run, manager.__exit__, None, None, None)
    stack.push_async_callback(call_in_slots, leave, slots=closing)
    return value

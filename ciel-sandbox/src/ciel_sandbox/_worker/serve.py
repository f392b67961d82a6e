"""Serves one toolset to the host, as lines of JSON. `_isolation/messages.py` has their shapes.

Nothing here is a guard, since the toolset can change all of it. The limits here only keep an
honest toolset within the host's.
"""

import asyncio
import itertools
import json
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import ciel
from ciel.runtime import Tool, ToolList, ToolRunner, load_toolset

REQUESTS, REPLIES = 3, 4  # The standard streams are left to the toolset.
MAX_MESSAGE_BYTES = 32 * 2**20
MAX_NESTED_AT_ONCE = 128
MAX_SECRETS = 256
MAX_TENANTS = 256
FREE_PROGRESS = 100
PROGRESS_SECONDS = 0.05
# A thread's whole stack counts towards `memory_mb`. At the usual 8 MB, the threads of one tenant's
# 64 calls would take half of the default.
STACK_BYTES = 2 * 2**20

Json = dict[str, Any]

_writing = threading.Lock()


def send(message: Json) -> None:
    line = _encoder.encode(message).encode()
    if len(line) >= MAX_MESSAGE_BYTES:
        raise ciel.ToolError(
            f"The tool ran, but what it sends is over the limit of {MAX_MESSAGE_BYTES >> 20} MB."
        )
    rest = memoryview(line + b"\n")
    with _writing:
        while rest:
            rest = rest[os.write(REPLIES, rest) :]


def _plain(value: object) -> object:
    from pydantic_core import to_jsonable_python

    return dict(value) if isinstance(value, Mapping) else to_jsonable_python(value)


_encoder = json.JSONEncoder(separators=(",", ":"), default=_plain, allow_nan=False)


class Tenant:
    """One tenant's settings, resources and tools."""

    def __init__(self, toolset: ciel.Toolset, request: Json, folder: str) -> None:
        self.written = request["settings"]
        self.runner = ToolRunner(
            toolset, tenant_id=request["tenant_id"], settings=self.written, folder=folder
        )
        self.listed = ToolList()
        self.requests = 0
        self._tools = {tool.name: tool for tool in toolset.tools}

    async def list_tools(self) -> ToolList:
        self.listed = await self.runner.tools()
        self._tools = {tool.name: tool for tool in self.listed if isinstance(tool, Tool)}
        return self.listed

    async def tool(self, name: str) -> Tool:
        if name not in self._tools:  # An earlier worker may have discovered it.
            await self.list_tools()
        if name not in self._tools:
            raise ciel.ToolUnavailable(f"The tool did not run: {name!r} is no longer offered.")
        return self._tools[name]


class Host:
    """Sends the host what one call asks of it."""

    def __init__(self, request: Json) -> None:
        self.answers: dict[int, asyncio.Future[Json]] = {}
        self._id = request["id"]
        self._tokens: dict[str, str] = request.get("tokens", {})
        self._numbers = itertools.count()
        self._room = asyncio.Semaphore(MAX_NESTED_AT_ONCE)
        self._secrets: set[str] = set()
        self._reports = 0
        self._reported_at = 0.0

    async def acall(
        self, name: str, arguments: Mapping[str, Any] | str | None, key: str | None
    ) -> ciel.ToolResult:
        if not isinstance(name, str):
            raise TypeError(f"A tool is called by its name, not by {name!r}. Pass tool.name.")
        if not isinstance(arguments, Mapping | str | None):
            raise TypeError(f"A tool's arguments are a dict, not a {type(arguments).__name__}.")
        async with self._room:
            number = next(self._numbers)
            answer = self.answers[number] = asyncio.get_running_loop().create_future()
            call = {"name": name, "arguments": arguments, "key": None if key is None else str(key)}
            send({"kind": "nested", "id": self._id, "number": number, **call})
            reply = await answer
        if "refusal" in reply:
            raise ciel.CielError(reply["refusal"])
        return ciel.ToolResult.from_dict(reply["result"])

    async def token(self, connection: ciel.Connection) -> str:
        return self._tokens[connection.name]

    def add_secret(self, value: str) -> None:
        if value not in self._secrets and len(self._secrets) < MAX_SECRETS:
            self._secrets.add(value)
            send({"kind": "secret", "id": self._id, "value": value})

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        self._reports += 1
        is_due = time.monotonic() - self._reported_at >= PROGRESS_SECONDS
        if self._reports <= FREE_PROGRESS or is_due or done == total:
            self._reported_at = time.monotonic()
            text = None if message is None else str(message)
            try:
                report = {"done": _number(done), "total": None if total is None else _number(total)}
                send({"kind": "progress", "id": self._id, "text": text, **report})
            except (TypeError, ValueError):  # It is no number, or one that JSON lacks.
                return


def _number(value: Any) -> float:
    """The host stops a worker for any other type, such as a `Decimal`."""
    return value if type(value) is int else float(value)


class Server:
    def __init__(self, toolset: ciel.Toolset, folder: str) -> None:
        self._toolset = toolset
        self._folder = folder
        self._tenants: dict[str | None, Tenant] = {}
        self._replaced: list[Tenant] = []
        self._running: dict[int, tuple[asyncio.Task[None], Host]] = {}
        self._buffer = bytearray()
        self._closed = asyncio.Event()

    async def serve(self) -> None:
        asyncio.get_running_loop().add_reader(REQUESTS, self._read)
        send({"kind": "ready"})
        await self._closed.wait()
        for tenant in (*self._tenants.values(), *self._replaced):
            await tenant.runner.aclose()
        os._exit(0)  # A thread that the toolset has left must not keep the worker alive.

    def _read(self) -> None:
        if not (chunk := os.read(REQUESTS, 65_536)):
            asyncio.get_running_loop().remove_reader(REQUESTS)
            self._closed.set()
        self._buffer += chunk
        if b"\n" in chunk:
            *lines, self._buffer = self._buffer.split(b"\n")
            for line in lines:
                self._receive(json.loads(line.decode()))

    def _receive(self, message: Json) -> None:
        if message["kind"] not in ("cancel", "answer"):
            host = Host(message)
            self._running[message["id"]] = asyncio.create_task(self._reply(message, host)), host
        elif message["id"] in self._running:
            task, host = self._running[message["id"]]
            if message["kind"] == "cancel":
                task.cancel()
            elif not (answer := host.answers.pop(message["number"])).done():
                answer.set_result(message)

    async def _reply(self, request: Json, host: Host) -> None:
        tenant = None
        try:
            tenant = self._tenant(request)
            tenant.requests += 1
            reply = await self._handle(request, tenant, host)
            is_outdated = bool(tenant.listed.is_outdated and tenant.listed.is_outdated())
            send({"kind": "reply", "id": request["id"], "is_outdated": is_outdated, **reply})
        except Exception as error:
            failure = {"error": str(error) or type(error).__name__, "raised": _raised(error)}
            send({"kind": "reply", "id": request["id"], **failure})
        finally:
            del self._running[request["id"]]
            if tenant:
                tenant.requests -= 1
            for unused in [each for each in self._replaced if not each.requests]:
                if unused in self._replaced:
                    self._replaced.remove(unused)
                    await unused.runner.aclose()

    def _tenant(self, request: Json) -> Tenant:
        """The host sends the settings each time, so a shared worker may forget any tenant."""
        tenant = self._tenants.pop(request["tenant_id"], None)
        if tenant and tenant.written != request["settings"]:
            self._replaced.append(tenant)
            tenant = None
        if len(self._tenants) >= MAX_TENANTS:
            self._replaced.append(self._tenants.pop(next(iter(self._tenants))))
        tenant = tenant or Tenant(self._toolset, request, self._folder)
        self._tenants[request["tenant_id"]] = tenant
        return tenant

    async def _handle(self, request: Json, tenant: Tenant, host: Host) -> Json:
        runner = tenant.runner
        if request["kind"] == "list":
            for secret in _secrets_in(runner.settings):
                host.add_secret(secret)
            return {"listing": self._listing(await tenant.list_tools(), runner)}
        tool = await tenant.tool(request["tool"])
        context: ciel.Context = ciel.Context(tenant_id=request["tenant_id"], **request["context"])
        if request["kind"] == "available":
            return {"data": await runner.is_available(tool, context)}
        if request["kind"] == "approval":
            return {"data": await runner.needs_approval(tool, request["arguments"], context)}
        result = await runner.run(tool, request["arguments"], context, host)
        return {
            "data": result.data,
            "media": [media.to_dict() for media in result.media],
            "metadata": result.metadata,
            "error": result.error,
            "error_kind": result.error_kind,
            "raised": result.exception and _raised(result.exception),
        }

    def _listing(self, tools: ToolList, runner: ToolRunner) -> Json:
        described = [_describe(tool, runner) for tool in tools if isinstance(tool, Tool)]
        if not tools.is_complete and f"connect_{self._toolset.name}" in {
            tool["name"] for tool in described
        }:
            raise ciel.ToolError("Its discover takes a connection, which cannot work isolated.")
        return {
            "tools": described,
            "faults": tools.faults,
            "is_complete": tools.is_complete,
            "may_change": self._toolset.discover is not None,
        }


def _describe(tool: Tool, runner: ToolRunner) -> Json:
    options = "timeout", "retries", "read_only", "idempotent", "serial", "only_calls_tools"
    return {
        "name": tool.name,
        "description": tool.spec.description,
        "parameters": tool.spec.parameters,
        "approval": "rule" if callable(tool.approval) else tool.approval,
        "has_available": tool.available is not None,
        "roles": None if tool.roles is None else sorted(tool.roles),
        "targets": tool.targets,
        "connections": [connection.name for connection in runner.connections(tool)],
        **{option: getattr(tool, option) for option in options},
    }


def _raised(error: BaseException) -> Json:
    """An exception without its message, which is sent only in its masked form."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    known = ciel.TokenRejected, ciel.ToolUnavailable, ciel.ToolError, ciel.ConfigError
    return {
        "base": next((kind.__name__ for kind in known if isinstance(error, kind)), "Exception"),
        "name": re.sub(r"\W", "_", type(error).__name__)[:100],
        "frames": "".join(traceback.format_tb(error.__traceback__))[-4000:],
        "pending": getattr(error, "pending", False) is True,
        "connection": error.connection if isinstance(error, ciel.TokenRejected) else None,
    }


def _secrets_in(value: Any) -> Iterator[str]:
    if hasattr(value, "get_secret_value"):
        secret = value.get_secret_value()
        yield secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret)
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _secrets_in(item)
    elif hasattr(type(value), "model_fields"):
        yield from _secrets_in(dict(value))
    elif hasattr(value, "__dataclass_fields__"):
        yield from _secrets_in([getattr(value, name, None) for name in value.__dataclass_fields__])


def main(name: str, folder: str, workspace: str) -> None:
    for descriptor in REQUESTS, REPLIES:
        os.set_inheritable(descriptor, False)
    threading.stack_size(STACK_BYTES)
    try:
        toolset = load_toolset(name)
    except ciel.CielError as error:
        sys.exit(str(error))
    if not workspace and toolset.settings and issubclass(toolset.settings, ciel.WorkspaceSettings):
        sys.exit(f'It works in a folder. Set workspace = "write" or "read" in [isolation.{name}].')
    if workspace and not (toolset.settings and "root" in toolset.settings.model_fields):
        sys.exit(f"It has no setting `root`. In [isolation.{name}], use `write`, not `workspace`.")
    asyncio.run(Server(toolset, folder).serve())


if __name__ == "__main__":
    main(*sys.argv[1:])

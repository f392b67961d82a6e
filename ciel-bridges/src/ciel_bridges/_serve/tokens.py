"""The verifiers that turn a bearer token into a caller."""

import asyncio
import hashlib
import inspect
import logging
import re
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import pydantic

import ciel
from ciel.runtime import ThreadPool, did_you_mean, read_table

SHORTEST_TOKEN = 16
VERIFIER_SECONDS = 10
VERIFIER_THREADS = 256
VERIFIER_THREADS_PER_TOKEN = 8

_log = logging.getLogger("ciel")

Verifier = Callable[[str], Any]


class _TokenEntry(pydantic.BaseModel):
    """One entry of `[[mcp.tokens]]`."""

    token: pydantic.SecretStr
    tenant: str | None = None
    user: str | None = None
    roles: list[str] = pydantic.Field(default=[])


class BearerTokens:
    """The tokens of `[[mcp.tokens]]`, and then those that a `ciel_token_verifier` plugin knows."""

    __module__ = "ciel_bridges.serving"

    def __init__(self, toolbox: ciel.Toolbox) -> None:
        entries = toolbox.config.section("mcp").get("tokens")
        static = [] if entries is None else [_static_verifier(entries, toolbox)]
        self._verifiers = [*static, *toolbox.plugins.ask("ciel_token_verifier")]
        self._threads = _VerifierThreads()

    @property
    def are_set_up(self) -> bool:
        """Whether the config has tokens, or a plugin verifies them."""
        return bool(self._verifiers)

    @staticmethod
    def in_header(values: Sequence[str]) -> str | None:
        """The token in a request's `Authorization` headers, if there is exactly one."""
        words = values[0].split() if len(values) == 1 else []
        return words[1] if len(words) == 2 and words[0].lower() == "bearer" else None

    async def verify(self, token: str) -> ciel.Caller | None:
        """The token's caller, or None. Raises `PluginError` if a verifier fails or is late."""
        try:
            async with asyncio.timeout(VERIFIER_SECONDS):
                return await self._verify(token)
        except Exception as error:
            # Only its type: the message may quote the token.
            problem = f"A token verifier raised {type(error).__name__}."
        _log.error("%s", problem)
        raise ciel.PluginError(problem)

    async def _verify(self, token: str) -> ciel.Caller | None:
        for verifier in self._verifiers:
            if inspect.iscoroutinefunction(verifier):
                verdict = verifier(token)
            else:
                verdict = await self._threads.call(verifier, token)
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
            if isinstance(verdict, ciel.Caller):
                return verdict
            if verdict:
                kind = type(verdict).__name__
                _log.error("A token verifier must return a Caller or None, not %s.", kind)
        return None


class _VerifierThreads:
    """Runs sync verifiers. The tenant is not known yet, so the threads are bounded per token."""

    def __init__(self) -> None:
        self._pool = ThreadPool(VERIFIER_THREADS, name="ciel-mcp-verifier")
        self._slots = weakref.WeakValueDictionary[object, asyncio.Semaphore]()
        self._running: set[asyncio.Task[Any]] = set()

    async def call(self, verifier: Verifier, token: str) -> Any:
        give_up_at = time.monotonic() + VERIFIER_SECONDS
        key = (asyncio.get_running_loop(), token)
        slots = self._slots.setdefault(key, asyncio.Semaphore(VERIFIER_THREADS_PER_TOKEN))

        def verify() -> Any:
            return verifier(token) if time.monotonic() < give_up_at else None

        def release(task: asyncio.Task[Any]) -> None:
            self._running.discard(task)
            slots.release()
            if not task.cancelled():
                task.exception()  # Its request may have ended.

        await slots.acquire()
        task = asyncio.create_task(self._pool.run(verify))
        self._running.add(task)
        task.add_done_callback(release)
        return await asyncio.shield(task)  # A stuck thread keeps its slot after its request ends.


def _static_verifier(entries: object, toolbox: ciel.Toolbox) -> Verifier:
    config = toolbox.config
    admits_others = "*" in config.tenants or toolbox.plugins.ask("ciel_tenant_source")
    if not isinstance(entries, list):
        raise config.error("write each token under [[mcp.tokens]].", "mcp", "tokens")
    callers: dict[bytes, ciel.Caller] = {}
    for number, written in enumerate(entries, 1):

        def error(problem: str, *keys: str, number: int = number) -> Exception:
            return config.error(": ".join([f"entry {number}", *keys, problem]), "mcp", "tokens")

        entry = read_table(_TokenEntry, written, error)
        token = entry.token.get_secret_value().strip()
        if len(token) < SHORTEST_TOKEN or not re.fullmatch(r"[!-~]+", token):
            raise error(
                f"a token is at least {SHORTEST_TOKEN} ASCII characters, without spaces. "
                "Make one with: openssl rand -hex 24"
            )
        if _digest(token) in callers:
            raise error("an earlier entry has the same token. Give each its own.")
        if config.tenants and not entry.tenant:
            raise error("tenants are declared, so set tenant to say whose token it is.")
        if config.tenants and not admits_others and entry.tenant not in config.tenants:
            hint = did_you_mean(str(entry.tenant), config.tenants, or_list=True)
            raise error(f"there is no such tenant.{hint}", "tenant")
        callers[_digest(token)] = ciel.Caller(entry.tenant, user=entry.user, roles=entry.roles)

    async def verify(token: str) -> ciel.Caller | None:
        return callers.get(_digest(token))

    return verify


def _digest(token: str) -> bytes:
    """Hash a token, so that the time of a look-up says nothing about any valid one."""
    return hashlib.sha256(token.encode()).digest()

"""Paying for one model request: reserve an upper bound, send it, and record what it used."""

from __future__ import annotations

import asyncio
import time

import attrs

from ciel._agent import tokens
from ciel._agent.prices import Tariff, find_tariff, priced
from ciel._aio.tasks import before_leaving, despite_cancellation
from ciel._calls.meter import required
from ciel._calls.pipeline import Pipeline
from ciel._calls.scope import Scope
from ciel._config.limits import Limits, sets_any
from ciel._values.chat import NO_USAGE, Usage
from ciel._values.errors import LimitExceeded, log_failure
from ciel._values.provider import ChatProvider, ChatRequest, ChatResponse

# If the host has not bounded the reply, it gets the first of these that the budget has room for.
OUTPUT_TOKENS = (8192, 2048, 256)

_DOLLAR_LIMITS = ("usd_per_day", "usd_per_month")
_OUTPUT_OPTIONS = ("max_tokens", "max_output_tokens", "max_completion_tokens")


class Spending:
    """The tries at one request, one after another."""

    _reservation: object = None
    _began = 0.0

    def __init__(
        self, pipeline: Pipeline, scope: Scope, provider: ChatProvider, scheme: str
    ) -> None:
        self.provider = provider
        self.is_metered = pipeline.meter is not None or scope.limits() is not None
        self._pipeline = pipeline
        self._scope = scope
        self._scheme = scheme

    async def reserve(self, request: ChatRequest) -> ChatRequest:
        """Begin a try. Return the request, under a budget with a bound on its reply."""
        limits = self._scope.limits()
        if limits and sets_any(limits, *_DOLLAR_LIMITS, "tokens_per_day", "requests_per_minute"):
            request = await self._reserve(request, limits)
        self._began = time.perf_counter()
        return request

    async def settle(self, request: ChatRequest, reply: ChatResponse) -> ChatResponse:
        """Return the reply with its cost, once that is recorded."""
        if self._pipeline.meter:  # A caller who leaves now must not leave the reservation open.
            return await despite_cancellation(self._price_and_record(request, reply))
        return await self._price_and_record(request, reply)

    async def settle_failure(self, request: ChatRequest, error: BaseException, shown: str) -> None:
        """A vendor bills a request that was under way, so leaving it must not be free."""
        if self._pipeline.meter and not isinstance(error, GeneratorExit):
            was_answering = shown or isinstance(error, asyncio.CancelledError)
            usage = _estimated(request, shown) if was_answering else NO_USAGE
            await before_leaving(self._record(request, None, usage, type(error).__name__))

    async def _price_and_record(self, request: ChatRequest, reply: ChatResponse) -> ChatResponse:
        usage = reply.usage
        if usage.total_tokens:
            usage = priced(usage, await self._tariff(request, reply))
            reply = attrs.evolve(reply, usage=usage)
        elif self._reservation is not None:  # A server that reports no usage must still count.
            usage = _estimated(request, repr(reply.choice.message.to_dict()))
        if self._pipeline.meter:
            await self._record(request, reply, usage, None)
        return reply

    async def _reserve(self, request: ChatRequest, limits: Limits) -> ChatRequest:
        meter, name = required(self._pipeline.meter), self._name(request, None)
        tariff = await self._tariff(request, None)
        if tariff is None and sets_any(limits, *_DOLLAR_LIMITS):
            raise LimitExceeded(
                f"There is a limit in dollars, but the model {name!r} has no price. Give it one in "
                f'the config: [prices."{name}"] with input_mtok and output_mtok, which may be 0.'
            )
        given = [
            n for key in _OUTPUT_OPTIONS if type(n := request.options.get(key)) is int and n > 0
        ]
        usual = getattr(self.provider, "default_max_tokens", None) or OUTPUT_TOKENS[0]
        outputs = [max(given)] if given else [min(most, usual) for most in OUTPUT_TOKENS]
        most = tokens.most_input_tokens(request)
        bounds = [_dearest(most, output, tariff) for output in outputs]
        context = self._scope.request_context()
        self._reservation, chosen = await meter.reserve(context, name, bounds, limits)
        if given or not sets_any(limits, *_DOLLAR_LIMITS, "tokens_per_day"):
            return request
        return request.replace(options={**request.options, "max_tokens": outputs[chosen]})

    async def _record(
        self, request: ChatRequest, reply: ChatResponse | None, usage: Usage, error: str | None
    ) -> None:
        milliseconds = (time.perf_counter() - self._began) * 1000
        try:
            if usage.total_tokens and usage.picodollars is None:
                usage = priced(usage, await self._tariff(request, reply))
            await required(self._pipeline.meter).record(
                self._scope.request_context(),
                self._name(request, reply),
                usage,
                reservation=self._reservation,
                duration_ms=milliseconds,
                error=error,
            )
        except Exception as failure:  # The reply is paid for, so it must not be lost over this.
            log_failure("A model request could not be recorded.", failure, self._scope.mask)

    def _asked_model(self, request: ChatRequest) -> str | None:
        name = request.model or getattr(self.provider, "model", None)
        return name if isinstance(name, str) else None

    def _name(self, request: ChatRequest, reply: ChatResponse | None) -> str:
        return self._asked_model(request) or (reply and reply.model) or self._scheme

    async def _tariff(self, request: ChatRequest, reply: ChatResponse | None) -> Tariff | None:
        asked, prices = self._asked_model(request), self._pipeline.prices
        for name in (f"{self._scheme}:{asked}", asked, self._scheme):
            if name in prices:
                return await find_tariff(prices, None, [name])
        vendor = getattr(self.provider, "vendor", None)
        return await find_tariff(prices, vendor, [reply.model if reply else None, asked])


def _dearest(input_tokens: int, output_tokens: int, tariff: Tariff | None) -> Usage:
    """Price a bound. Writing the input to a cache may cost more than sending it plainly."""
    plain = Usage(input_tokens=input_tokens, output_tokens=output_tokens)
    both = [
        priced(u, tariff) for u in (plain, attrs.evolve(plain, cache_write_tokens=input_tokens))
    ]
    return max(both, key=lambda usage: usage.picodollars or 0)


def _estimated(request: ChatRequest, answer: str) -> Usage:
    sent = tokens.estimate(request.messages, request.tools)
    return Usage(input_tokens=sent, output_tokens=tokens.estimate_text(answer))

"""What tokens cost: by the config's `[prices]`, or else by the data that genai-prices ships."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

import attrs

from ciel._aio import threads
from ciel._config.limits import Price
from ciel._values.chat import PICODOLLARS, Usage

Tariff = Callable[[Usage], Decimal]

_SELF_HOSTED = ("llama.cpp", "ollama")
_PROVIDER_IDS = {
    "aws.bedrock": "aws",
    "azure.ai.inference": "azure",
    "azure.ai.openai": "azure",
    "gcp.gemini": "google",
    "gcp.vertex_ai": "google",
    "mistral_ai": "mistral",
    "x_ai": "x-ai",
}


async def find_tariff(
    prices: Mapping[str, Price], vendor: str | None, names: Iterable[str | None]
) -> Tariff | None:
    """Return the tariff for the first of a model's names that has one. The config comes first."""
    known = list(filter(None, names))
    for name in known:
        if price := prices.get(name):
            return functools.partial(_cost_by_config, price)
    if not known or vendor in _SELF_HOSTED:
        return None
    if not _library.cache_info().currsize:  # Loading it takes a good part of a second.
        await threads.call(_library)
    return next(filter(None, (_tariff_in_library(vendor, name) for name in known)), None)


def priced(usage: Usage, tariff: Tariff | None) -> Usage:
    if tariff is None or usage.picodollars is not None:
        return usage
    return attrs.evolve(usage, picodollars=math.ceil(tariff(usage) * PICODOLLARS))


def _parts_of_input(usage: Usage) -> tuple[int, int, int]:
    """Split the input into fresh, read and written tokens, even if a server's counts disagree."""
    read, written = max(usage.cached_tokens, 0), max(usage.cache_write_tokens, 0)
    return max(usage.input_tokens - read - written, 0), read, written


def _cost_by_config(price: Price, usage: Usage) -> Decimal:
    fresh, read, written = _parts_of_input(usage)
    return (
        fresh * price["input_mtok"]
        + read * price.get("cache_read_mtok", price["input_mtok"])
        + written * price.get("cache_write_mtok", price["input_mtok"])
        + max(usage.output_tokens, 0) * price["output_mtok"]
    ) / 1_000_000


@functools.cache
def _library() -> Any:
    try:
        import genai_prices
    except ImportError:
        return None
    genai_prices.data_snapshot.get_snapshot()
    return genai_prices


@functools.lru_cache(1024)
def _tariff_in_library(vendor: str | None, name: str) -> Tariff | None:
    if not (library := _library()):
        return None
    provider_id = vendor and _PROVIDER_IDS.get(vendor, vendor)

    def tariff(usage: Usage) -> Decimal:
        fresh, read, written = _parts_of_input(usage)
        output = max(usage.output_tokens, 0)
        tokens = library.Usage(
            input_tokens=fresh + read + written,
            cache_read_tokens=read,
            cache_write_tokens=written,
            output_tokens=output,
        )
        return Decimal(library.calc_price(tokens, name, provider_id=provider_id).total_price)

    with contextlib.suppress(LookupError, ValueError):
        # The library lists some models without any price, which must not pass for being free.
        if tariff(Usage(input_tokens=1000, output_tokens=1000)) or name.endswith(":free"):
            return tariff
    return None

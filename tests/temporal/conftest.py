import asyncio
import contextlib

import pytest

import ciel_temporal
import support_temporal
from support_temporal import Shop


@pytest.fixture(scope="session")
def address():
    """A low threshold lets a short run reach continue-as-new."""
    with support_temporal.server("limit.historyCount.suggestContinueAsNew=60") as address:
        yield address


@pytest.fixture
def open_shop(address, tmp_path):
    with contextlib.ExitStack() as stack:

        def open_shop(**options):
            shop = stack.enter_context(contextlib.closing(Shop(tmp_path, address, **options)))
            shop.client = ciel_temporal.Client(shop.agent)
            return shop

        yield open_shop


@pytest.fixture
def shop(open_shop):
    return open_shop()


@pytest.fixture
def serving():
    """`async with serving(agent):` runs a worker in this process."""

    @contextlib.asynccontextmanager
    async def serving(agent, **options):
        task = asyncio.create_task(ciel_temporal.Worker(agent, **options).arun())
        try:
            async with asyncio.timeout(support_temporal.PATIENCE):
                yield
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    return serving

import asyncio
import contextlib

import pytest

import ciel
import ciel_temporal
import support_postgres
import support_temporal
from support_temporal import Planner, Shop


@pytest.fixture(scope="session")
def address():
    """A low threshold lets a short run reach continue-as-new."""
    with support_temporal.server("limit.historyCount.suggestContinueAsNew=60") as address:
        yield address


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    sqlite = contextlib.nullcontext(f"sqlite:///{tmp_path}/ciel.db")
    with sqlite if request.param == "sqlite" else support_postgres.database() as url:
        yield url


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
def build(address, tmp_path, request):
    """`build(**options)` gives an agent, its client and its ledger.

    All agents share the ledger, which is the one at `url` if the test has that fixture.
    """
    has_url = "url" in request.fixturenames
    url = request.getfixturevalue("url") if has_url else f"sqlite:///{tmp_path}/ciel.db"
    with contextlib.ExitStack() as stack:

        def build(*, config=(), queues=(), temporal=(), **options):
            temporal = {"address": address, "task_queue": tmp_path.name, **dict(temporal)}
            tables = {"ledger": {"url": url}}
            tables |= {"temporal": temporal | {"queues": dict(queues)}, **dict(config)}
            options.setdefault("provider", Planner(tmp_path))
            agent = stack.enter_context(ciel.Agent(config=tables, **options))
            ledger = agent.toolbox.plugins.ask_one("ciel_run_store")
            return agent, ciel_temporal.Client(agent), ledger

        yield build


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

import contextlib

import pytest

import ciel_server
from support_server import Desk, agent_in, http_client, running


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that starts a server of its own is slow."""
    for item in items:
        if "open_desk" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def http():
    with http_client() as client:
        yield client


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    # The tests poll much faster than a person's browser does.
    agent = agent_in(folder, server={"limits": {"requests_per_minute": 100_000}})
    with agent, running(ciel_server.app(agent)) as url:
        yield url, folder, agent


@pytest.fixture
def desk(http, shared_server):
    """A new tenant on a server that many tests share."""
    return Desk(http, *shared_server)


@pytest.fixture
def open_desk(http, tmp_path):
    """`open_desk(app={...}, **config)` serves a desk of its own. All have one ledger and tenant."""
    with contextlib.ExitStack() as stack:

        def open_desk(*, app=(), **config):
            agent = stack.enter_context(agent_in(tmp_path, **config))
            serving = stack.enter_context(contextlib.ExitStack())
            url = serving.enter_context(running(ciel_server.app(agent, **dict(app))))
            desk = Desk(http, url, tmp_path, agent, tenant="acme")
            desk.close = serving.close
            return desk

        yield open_desk

import socket
from contextlib import ExitStack

import pytest

import ciel
from support_toolsets import Caller, Site, serving


@pytest.fixture
def site():
    with serving(Site()) as site:
        yield site


@pytest.fixture
def other_site():
    with serving(Site()) as site:
        yield site


@pytest.fixture
def configure():
    """Make a caller of the HTTP tools that, unless told otherwise, may reach the test's site."""
    with ExitStack() as stack:

        def make(approver=lambda call: True, **settings):
            config = {"settings": {"http": {"allow_private": ["127.0.0.1"], **settings}}}
            toolbox = ciel.Toolbox(toolsets=["http"], config=config, approver=approver)
            return Caller(stack.enter_context(toolbox))

        yield make


@pytest.fixture
def web(configure):
    return configure()


@pytest.fixture(autouse=True)
def dns(monkeypatch):
    """Stands in for the resolver: each name has a list of answers, and the last one repeats."""
    answers = {}

    def getaddrinfo(host, port, *_, **__):
        if not (queue := answers.get(host.decode() if isinstance(host, bytes) else host)):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        address = queue.pop(0) if len(queue) > 1 else queue[0]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port or 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return answers

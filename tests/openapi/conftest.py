from contextlib import ExitStack

import pytest

import ciel
from ciel_openapi import openapi_toolset
from support_openapi import Api
from support_toolsets import Caller, serving


@pytest.fixture
def api():
    with serving(Api()) as server:
        yield server


@pytest.fixture
def other_api():
    with serving(Api()) as server:
        yield server


@pytest.fixture
def open_toolbox():
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(ciel.Toolbox(**options))


@pytest.fixture
def offer(api, open_toolbox):
    """Make a caller of a description's tools. They go to the test's own server."""

    def make(spec, *, config=None, plugins=(), **keys):
        toolset = openapi_toolset("shop", spec=spec, **{"base_url": api.url} | keys)
        return Caller(open_toolbox(toolsets=[toolset], config=config, plugins=plugins))

    return make

from contextlib import ExitStack

import pytest

import ciel
from support_toolsets import Caller


@pytest.fixture
def configure(tmp_path):
    """Make a caller of the file tools for the tenant acme, with the given settings."""
    with ExitStack() as stack:

        def make(**settings):
            config = {"settings": {"file": {"root": f"{tmp_path}/w/{{tenant_id}}", **settings}}}
            return Caller(stack.enter_context(ciel.Toolbox(toolsets=["file"], config=config)))

        yield make


@pytest.fixture
def files(configure):
    return configure()


@pytest.fixture
def root(tmp_path):
    """The workspace of acme."""
    folder = tmp_path / "w" / "acme"
    folder.mkdir(parents=True)
    return folder

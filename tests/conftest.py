import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from support import ROOT, run

settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("quick")

UV = (sys.executable, "-m", "uv")


@pytest.fixture
def anyio_backend():
    """Async tests are marked `pytest.mark.anyio`."""
    return "asyncio"


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    """The built wheel of each distribution, by name."""
    folder = os.environ.get("CIEL_WHEELS")
    if not folder:
        folder = tmp_path_factory.mktemp("wheels")
        run(*UV, "build", "--all-packages", "--wheel", "--out-dir", folder, cwd=ROOT)
    return {path.name.split("-")[0].replace("_", "-"): path for path in Path(folder).glob("*.whl")}


@pytest.fixture(scope="session")
def clean_environment(wheels, tmp_path_factory):
    """Make an environment with only the given requirements, and return its `bin` folder.

    Our own names, such as `ciel-models[openai]`, stand for their built wheels.
    """

    def requirement(text):
        name, bracket, extras = str(text).partition("[")
        return f"{wheels.get(name, name)}{bracket}{extras}"

    def make(*requirements):
        home = tmp_path_factory.mktemp("environment")
        run(*UV, "venv", "--python", sys.executable, home, cwd=home.parent)
        run(*UV, "pip", "install", "--python", home, *map(requirement, requirements), cwd=home)
        return home / "bin"

    return make

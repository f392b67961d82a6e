"""The built wheel on its own, and the example on a real model."""

import pytest

from support import run

pytestmark = pytest.mark.slow

WITHOUT_EXTRAS = """
import ciel, ciel_ledger

with ciel.Toolbox(config={"plugins": ["ledger"]}) as toolbox:
    toolbox.call("refund")
print(next(ciel_ledger.Ledger().audit()).outcome)
try:
    ciel_ledger.Ledger("postgresql://127.0.0.1/ciel")
except ciel.ConfigError as error:
    print(error)
"""


def test_the_wheel_needs_neither_the_command_nor_a_driver(clean_environment, tmp_path):
    python = clean_environment("ciel-core", "ciel-ledger") / "python"
    outcome, advice = run(python, "-c", WITHOUT_EXTRAS, cwd=tmp_path).stdout.splitlines()
    assert outcome == "unknown_tool"
    assert "'./ciel-ledger[postgres]'" in advice

import pytest

from support import ROOT
from support_api import listing


@pytest.mark.slow
def test_the_public_api_is_the_checked_in_listing():
    """A removed or changed line breaks users. After an addition, run tests/support_api.py."""
    assert listing().splitlines() == (ROOT / "docs" / "api.md").read_text("utf-8").splitlines()

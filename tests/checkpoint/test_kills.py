import sys
from pathlib import Path

import pytest

from tests.commands.jobs import succeed


@pytest.mark.slow
@pytest.mark.parametrize("saving", ["output.async_save=false", "output.async_save=true"])
def test_a_run_whose_ranks_are_killed_at_random_ends_as_an_unbroken_one(saving):
    """`make test-kills` runs 50 rounds."""
    result = succeed([sys.executable, "-m", "tests.checkpoint.kills", 3, saving], cwd=Path(__file__).parents[2])
    assert "After 3 kills" in result.stdout

"""One short job, for the oldest torch. tests/integration/python/distributed has the full tests."""

from pathlib import Path

import pytest


@pytest.mark.oldest
def test_ddp_and_fsdp2_resume_exactly(launch, run):
    output = launch(Path(__file__).with_name("resuming_ranks.py"), run, ranks=2).wait().output
    assert [output.count(f"{kind} resumed exactly") for kind in ("ddp", "fsdp")] == [2, 2]

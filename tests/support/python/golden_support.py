"""Where the golden checkpoints are."""

from pathlib import Path

GOLDEN = Path(__file__).parents[2] / "golden/format-1"
UNRELEASED = GOLDEN.with_name("unreleased")

"""Where the golden checkpoints are."""

from pathlib import Path

GOLDEN = Path(__file__).parents[2] / "golden/format-1"
FORMAT_2 = GOLDEN.with_name("format-2")

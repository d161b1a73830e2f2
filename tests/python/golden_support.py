"""The golden checkpoints, and their values under the module name that the files record."""

import importlib
import sys
from pathlib import Path

GOLDEN = Path(__file__).parents[1] / "golden/format-1"
UNRELEASED = GOLDEN.with_name("unreleased")
sys.path.append(str(GOLDEN.parent))
golden = importlib.import_module("golden_values")

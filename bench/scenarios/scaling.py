"""How the commit and one rank's restore planning grow with the ranks, by the program many_ranks."""

import json
import subprocess
from pathlib import Path

from bench.harness.results import Samples, Scenario, target
from bench.harness.worker import BenchError

PROJECT = Path(__file__).parents[2]
BUILD = PROJECT / "build" / "bench"
RANKS = (102, 1024)
LIMIT = 12


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchError(f"{command[0]} failed:\n{(done.stdout + done.stderr)[-4000:]}")
    return done.stdout


def measure(root: Path, scale: float, rounds: int) -> Scenario:
    _run("cmake", "-S", PROJECT, "-B", BUILD, "-DCMAKE_BUILD_TYPE=Release", "-DCKPTD_TESTS=ON")
    _run("cmake", "--build", BUILD, "--target", "many_ranks")
    few, many = (max(2, round(count * scale)) for count in RANKS)
    options = ("--json", f"--rounds={rounds}", f"--ranks={few},{many}")
    found = json.loads(_run(BUILD / "testbin" / "many_ranks", root, *options))
    samples: Samples = {
        f"{size['ranks']:,} ranks": {
            "commit_s": [size["commit_ms"] / 1000],
            "plan_s": [size["plan_ms"] / 1000],
        }
        for size in found["sizes"]
    }
    return Scenario(
        f"Simulated ranks, each with a shard of {found['tensors']} tensors.",
        samples,
        [
            target(f"commit, {many:,} / {few:,} ranks", found["commit_ratio"], LIMIT),
            target(f"restore planning, {many:,} / {few:,} ranks", found["plan_ratio"], LIMIT),
        ],
    )

"""Runs a scenario's module on several CPU ranks, and reads what rank 0 measured."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.harness.results import Samples
from bench.harness.worker import BenchError


def measure_stalls(
    module: str, ranks: int, root: Path, arguments: list[str], settings: dict[str, str]
) -> tuple[Samples, int]:
    """Each contender's stalls, and the bytes that a rank holds. The ranks write `result.json`."""
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    program = [f"--nproc-per-node={ranks}", "-m", module, str(root), *arguments]
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    usual = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with tempfile.TemporaryDirectory() as logs:
        command = [sys.executable, "-m", *launcher, f"--log-dir={logs}", *program]
        done = subprocess.run(
            command, env=os.environ | usual | settings, capture_output=True, text=True, check=False
        )
    if done.returncode:
        raise BenchError(f"the ranks of {module} failed:\n{done.stderr[-4000:]}")
    result = json.loads((root / "result.json").read_text())
    samples: Samples = {
        name: {"first_stall_s": stalls[:1], "stall_s": stalls[1:]}
        for name, stalls in result["stalls"].items()
    }
    return samples, result["raw_bytes"]

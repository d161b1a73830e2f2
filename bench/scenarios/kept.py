"""How a save and `ckptctl ls` grow with the number of checkpoints that a run keeps."""

import contextlib
import os
import subprocess
import time
from pathlib import Path
from statistics import median

import numpy as np

import ckptd

from bench.harness.results import MIB, Samples, Scenario, ratio_target, record, target
from bench.harness.turns import in_turn
from bench.harness.worker import BenchError

FEW = 10
MIDDLE = 100
MANY = 1000
TENSORS = 16
STATE_BYTES = MIB
SAVES = 200
LISTINGS = 15
PAUSE_S = 0.02  # a training step, in which the daemon deletes what it pruned
DURABLE_LIMIT = 1.2
LINEAR_LIMIT = 1.2


def _time_listing(run: Path, count: int) -> float:
    ckptctl = Path(ckptd.__file__).with_name("bin") / "ckptctl"
    began = time.perf_counter()
    done = subprocess.run([ckptctl, "ls", run], capture_output=True, check=True)
    seconds = time.perf_counter() - began
    if len(done.stdout.splitlines()) < count + 1:
        raise BenchError(f"{run} does not hold {count} checkpoints")
    return seconds


def measure(root: Path, scale: float) -> Scenario:
    counts = [FEW, max(FEW + 1, round(MIDDLE * scale)), max(2 * FEW, round(MANY * scale))]
    weights = np.random.default_rng(0).random((TENSORS, STATE_BYTES // 4 // TENSORS), np.float32)
    state = {str(number): row for number, row in enumerate(weights)}
    samples: Samples = {f"{count:,} kept": {} for count in counts}

    def save(ckpt: ckptd.Checkpointer, step: int) -> ckptd.Ticket:
        np.multiply(weights, 0.999, out=weights)
        return ckpt.save(step, state, name=f"checkpoint-{step}", labels="latest")

    with contextlib.ExitStack() as stack:
        runs = {
            count: stack.enter_context(ckptd.Checkpointer(root / str(count), keep_last=count))
            for count in counts
        }
        for count, ckpt in runs.items():
            for step in range(count + 2):
                save(ckpt, step).wait()
        os.sync()
        for number in range(max(5, round(SAVES * scale))):
            for count in in_turn(counts, number):
                time.sleep(PAUSE_S)
                began = time.perf_counter()
                save(runs[count], count + 2 + number).wait()
                durable_s = time.perf_counter() - began
                runs[count].wait()
                pruned_s = time.perf_counter() - began
                record(samples, f"{count:,} kept", durable_s=durable_s, pruned_s=pruned_s)
    for number in range(LISTINGS):
        for count in in_turn(counts, number):
            record(samples, f"{count:,} kept", ls_s=_time_listing(root / str(count), count))

    few, middle, many = samples.values()
    each_s = [median(run["ls_s"]) / n for run, n in ((middle, counts[1]), (many, counts[2]))]
    return Scenario(
        f"Runs at their keep_last take turns to save {STATE_BYTES // MIB} MiB under a name and a "
        "label, and to prune their oldest.",
        samples,
        [
            ratio_target(
                f"time to durable, {counts[2]:,} / {FEW} kept",
                many,
                few,
                "durable_s",
                DURABLE_LIMIT,
            ),
            target(
                f"ls for each checkpoint, {counts[2]:,} / {counts[1]} kept",
                each_s[1] / each_s[0],
                LINEAR_LIMIT,
            ),
        ],
    )

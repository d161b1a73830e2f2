"""What a whole LoRA model costs a run: the bytes that a save writes, the copies of the base that
the run holds, and how the choice among them grows with the checkpoints that are kept."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ckptd

from bench.harness.results import MIB, Samples, Scenario, Target, ratio_target, record, target
from bench.harness.turns import in_turn

LAYERS = 8
BASE_BYTES = 256 * MIB
SMALL_BASE_BYTES = MIB
TRAINED_SHARE = 0.02
FIRST_STEADY_SAVE = 5
LOSSES = (9, 8, 9, 9, 9, 7, 6, 9, 5, 9, 9, 4)
POLICIES: dict[str, dict[str, Any]] = {
    "keep all": {},
    "last 2": {"keep_last": 2},
    "last 3": {"keep_last": 3},
    "last, every 4th": {"keep_last": 1, "keep_every": 4},
    "last and best": {"keep_last": 1, "keep_best": ("loss", "min", 1)},
}
FEW = 10
MANY = 1000
TIMED_SAVES = 100
PAUSE_S = 0.02  # a training step, in which the daemon deletes what it pruned


class Model:
    """Random bytes, so that stored and raw sizes agree. Frozen and trained layers alternate."""

    def __init__(self, base_bytes: int) -> None:
        self._random = np.random.default_rng(0)
        self.state: dict[str, NDArray[np.uint8]] = {}
        frozen, trained = base_bytes // LAYERS, round(base_bytes * TRAINED_SHARE) // LAYERS
        for layer in range(LAYERS):
            self.state[f"{layer}.base"] = self._noise(frozen)
            self.state[f"{layer}.lora"] = self._noise(trained)
        self.base_bytes, self.trained_bytes = LAYERS * frozen, LAYERS * trained

    def _noise(self, size_bytes: int) -> NDArray[np.uint8]:
        return self._random.integers(0, 256, size_bytes, np.uint8)

    def train(self) -> None:
        for layer in range(LAYERS):
            self.state[f"{layer}.lora"] += 1


def _bytes_held(run: Path) -> int:
    """Each file once, with those that the daemon holds out of sight but not its trash."""
    files = [*run.glob("[!.]*/*"), *run.glob(".pending/*/spare-*/*")]
    return sum({status.st_ino: status.st_size for status in map(os.stat, files)}.values())


def _follow_policy(run: Path, model: Model, policy: dict[str, Any]) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {"new_bytes": [], "base_copies": []}
    with ckptd.Checkpointer(run, **policy) as ckpt:
        for step, loss in enumerate(LOSSES, 1):
            model.train()
            ckpt.save(step, model.state, metrics={"loss": loss})
            ckpt.wait()
            kept = ckptd.checkpoints(run)
            base_bytes = _bytes_held(run) - len(kept) * model.trained_bytes
            figures["base_copies"].append(round(base_bytes / model.base_bytes, 1))
            if step >= FIRST_STEADY_SAVE:
                figures["new_bytes"].append(kept[-1].new_bytes)
    return figures


def _time_choosing(root: Path, scale: float, samples: Samples) -> Target:
    model = Model(SMALL_BASE_BYTES)
    counts = [FEW, max(2 * FEW, round(MANY * scale))]
    with contextlib.ExitStack() as stack:
        runs = {
            count: stack.enter_context(ckptd.Checkpointer(root / str(count), keep_last=count))
            for count in counts
        }
        for count, ckpt in runs.items():
            for step in range(count + 2):
                model.train()
                ckpt.save(step, model.state).wait()
        os.sync()
        for number in range(max(5, round(TIMED_SAVES * scale))):
            model.train()
            for count in in_turn(counts, number):
                time.sleep(PAUSE_S)
                began = time.perf_counter()
                runs[count].save(count + 2 + number, model.state).wait()
                record(samples, f"{count:,} kept", durable_s=time.perf_counter() - began)
                runs[count].wait()
    few, many = (samples[f"{count:,} kept"] for count in counts)
    name = f"time to durable with a base, {counts[1]:,} / {FEW} kept"
    return ratio_target(name, many, few, "durable_s", 1.2)


def measure(root: Path, scale: float) -> Scenario:
    model = Model(max(SMALL_BASE_BYTES, round(BASE_BYTES * scale)))
    samples = {
        name: _follow_policy(root / f"policy-{number}", model, policy)
        for number, (name, policy) in enumerate(POLICIES.items())
    }
    most_bytes = max(max(each["new_bytes"]) for each in samples.values())
    most_copies = max(max(each["base_copies"]) for each in samples.values())
    allowed_bytes = model.trained_bytes + 0.02 * model.base_bytes
    targets = [
        target("new bytes / (trained state + 2% of the base)", most_bytes / allowed_bytes, 1),
        target("copies of the base in a run", most_copies, 3),
        _time_choosing(root, scale, samples),
    ]
    heading = (
        f"A frozen base of {model.base_bytes / MIB:.0f} MiB under each policy, with the new bytes "
        f"from the fifth save on.\nThe times are for a base of {SMALL_BASE_BYTES // MIB} MiB."
    )
    return Scenario(heading, samples, targets, model.base_bytes + model.trained_bytes)

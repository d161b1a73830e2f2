"""Each framework saves a model with AdamW by its stock means and through its adapter, in turn."""

import importlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.harness import system, workload
from bench.harness.results import Scenario, ratio_target

FRAMEWORKS = ("accelerate", "transformers", "lightning", "dcp")
LIMIT = 0.333
TOKENS = 32


@dataclass(frozen=True)
class Savers:
    """What the context manager `savers(root, model, batch)` of each framework's module gives.

    Both saves take a step, which counts from 1, and do all that the framework does for a
    checkpoint, so that training could go on when they return.
    """

    stock_name: str
    stock: Callable[[int], object]
    ours: Callable[[int], object]
    # Outside the timing: waits until ours is durable, and removes what stock saves have written.
    settle: Callable[[], object]


def _stall_s(save: Callable[[int], object], step: int, savers: Savers) -> float:
    os.sync()
    start = time.perf_counter()
    save(step)
    seconds = time.perf_counter() - start
    savers.settle()
    system.wait_until_idle([pid] if (pid := system.daemon_pid()) else [])
    return seconds


def measure(root: Path, framework: str, model_name: str, rounds: int) -> Scenario:
    model, tokens = workload.model_and_tokens(model_name)
    module = importlib.import_module(f".{framework}", __package__)
    with module.savers(root, model.train(), tokens[None, :TOKENS]) as savers:
        saves = {"ckptd": savers.ours, savers.stock_name: savers.stock}
        stalls: dict[str, list[float]] = {name: [] for name in saves}
        for step in range(1, rounds + 2):
            for name, save in saves.items():
                stalls[name].append(_stall_s(save, step, savers))
    samples = {name: {"first_stall_s": s[:1], "stall_s": s[1:]} for name, s in stalls.items()}
    theirs = savers.stock_name
    name = f"{framework} stall / {theirs}"
    return Scenario(
        f"{model_name} with AdamW under {framework}. {theirs} is as the framework ships it.",
        samples,
        [ratio_target(name, samples["ckptd"], samples[theirs], "stall_s", LIMIT)],
    )

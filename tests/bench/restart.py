"""A trainer is killed after a save, and its successor restores from the daemon's memory."""

import gc
import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import torch

import ckptd

from . import memory, system
from .report import Scenario, ratio_target
from .scenarios import Samples
from .worker import BenchError

FLOOR_COPIES = 3
LIMIT = 1.5


@dataclass(frozen=True)
class Life:
    """What one trainer saw."""

    floor_s: float
    open_s: float
    restore_s: float
    raw_bytes: int
    from_memory_bytes: int
    restored: list[int]  # checksums
    saved: list[int]


def _copy_floor_s(tensors: list[torch.Tensor]) -> float:
    """`copy_` into the very tensors that the restore fills."""
    sources, seconds = [tensor.clone() for tensor in tensors], []
    for _ in range(FLOOR_COPIES):
        start = time.perf_counter()
        for tensor, source in zip(tensors, sources, strict=True):
            tensor.copy_(source)
        seconds.append(time.perf_counter() - start)
    return median(seconds)


def _live_and_die(report: Connection, run: Path, scale: float, step: int) -> None:
    state = memory.trainer(scale, seed=step)
    tensors = memory.tensors_of(state)
    gc.collect()
    daemon = system.daemon_pid()
    system.wait_until_idle([os.getpid(), *([daemon] if daemon else [])])
    floor_s = _copy_floor_s(tensors)

    start = time.perf_counter()
    checkpointer = ckptd.Checkpointer(run, keep_last=1)
    opened = time.perf_counter()
    checkpointer.restore(state)
    times = (floor_s, opened - start, time.perf_counter() - opened)

    sizes = (sum(each.nbytes for each in tensors), checkpointer.stats.restored_from_memory_bytes)
    restored = memory.checksums_of(state)
    for tensor in tensors:
        tensor.add_(1)
    report.send(Life(*times, *sizes, restored, memory.checksums_of(state)))
    checkpointer.save(step, state)
    os.kill(os.getpid(), signal.SIGKILL)


def _one_life(run: Path, scale: float, step: int) -> Life:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    trainer = context.Process(target=_live_and_die, args=(theirs, run, scale, step))
    trainer.start()
    theirs.close()
    trainer.join()
    if trainer.exitcode != -signal.SIGKILL:
        raise BenchError(f"the trainer of step {step} failed")
    try:
        life: Life = ours.recv()
    except EOFError as error:
        raise BenchError(f"the trainer of step {step} was killed too early") from error
    return life


def measure(root: Path, scale: float, rounds: int) -> Scenario:
    ours: dict[str, list[float]] = {"open_s": [], "restore_s": []}
    floor: dict[str, list[float]] = {"restore_s": []}
    earlier = _one_life(root / "run", scale, 0)
    for step in range(1, rounds + 1):
        life = _one_life(root / "run", scale, step)
        if life.restored != earlier.saved:
            raise BenchError("ckptd did not restore what the killed trainer had saved")
        if life.from_memory_bytes < life.raw_bytes:
            raise BenchError(
                f"only {life.from_memory_bytes} of {life.raw_bytes} bytes came from memory"
            )
        ours["open_s"].append(life.open_s)
        ours["restore_s"].append(life.restore_s)
        floor["restore_s"].append(life.floor_s)
        earlier = life
    samples: Samples = {"ckptd": ours, "copy-floor": floor}
    return Scenario(
        f"A new process restores {earlier.raw_bytes / 1e9:.2f} GB, checked, from the daemon's "
        "memory into a module and an AdamW that has state.\nThe trainer before it was killed as "
        "its save returned, and the daemon has finished writing that save.",
        samples,
        [ratio_target("restore from memory / copy-floor", ours, floor, "restore_s", LIMIT)],
    )

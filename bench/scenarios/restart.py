"""A trainer is killed after a save, and its successor restores from the daemon's memory."""

import gc
import mmap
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

from bench.contenders.registry import CONTENDERS
from bench.harness import system
from bench.harness.results import Samples, Scenario, record
from bench.harness.worker import BenchError
from bench.scenarios import memory, targets

FLOOR_COPIES = 3
MAPPING_PEERS = ("torch.save", "safetensors")  # the quickest from a warm cache


@dataclass(frozen=True)
class Life:
    """What one trainer saw."""

    others_s: dict[str, float]
    open_s: float
    restore_s: float  # opening included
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


def _warm_restore_s(name: str, root: Path, tensors: list[torch.Tensor]) -> float:
    """Into the same tensors, from a file that the first trainer writes."""
    state = {str(place): tensor for place, tensor in enumerate(tensors)}
    peer = CONTENDERS[name](root / name, state, mmap.mmap(-1, 1))
    if not peer.root.exists():
        peer.root.mkdir()
        peer.save(0)
        peer.wait(0)
    system.read_into_cache(peer.root)
    start = time.perf_counter()
    peer.restore(0)
    return time.perf_counter() - start


def _live_and_die(report: Connection, run: Path, scale: float, step: int) -> None:
    state = memory.trainer(scale, seed=step)
    tensors = memory.tensors_of(state)
    gc.collect()
    daemon = system.daemon_pid()
    system.wait_until_idle([os.getpid(), *([daemon] if daemon else [])])
    others_s = {name: _warm_restore_s(name, run.parent, tensors) for name in MAPPING_PEERS}
    others_s["copy-floor"] = _copy_floor_s(tensors)

    start = time.perf_counter()
    checkpointer = ckptd.Checkpointer(run, keep_last=1)
    opened = time.perf_counter()
    checkpointer.restore(state)
    times = (others_s, opened - start, time.perf_counter() - start)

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
    samples: Samples = {}
    earlier = _one_life(root / "run", scale, 0)
    for step in range(1, rounds + 1):
        life = _one_life(root / "run", scale, step)
        if life.restored != earlier.saved:
            raise BenchError("ckptd did not restore what the killed trainer had saved")
        if life.from_memory_bytes < life.raw_bytes:
            raise BenchError(
                f"only {life.from_memory_bytes} of {life.raw_bytes} bytes came from memory"
            )
        record(samples, "ckptd", open_s=life.open_s, restore_s=life.restore_s)
        for name, seconds in life.others_s.items():
            record(samples, name, restore_s=seconds)
        earlier = life
    return Scenario(
        f"A new process restores {earlier.raw_bytes / 1e9:.2f} GB, checked, from the daemon's "
        "memory into a module and an AdamW that has state.\nThe trainer before it was killed as "
        "its save returned, and the daemon has finished writing that save.\n"
        "ckptd's restore includes its opening. The peers read the page cache, unchecked.",
        samples,
        targets.against(samples, "restore from memory", "restore_s", 1),
    )

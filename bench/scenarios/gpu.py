"""The comparison with the model on a GPU. With `device="cpu"` the same code can be rehearsed."""

import mmap
import os
import time
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from statistics import median

import torch

from bench.contenders.floors import CopyFloor
from bench.contenders.standard import Contender
from bench.harness import system, workload
from bench.harness.results import MIB, Samples, Scenario, SkippedError, Target, record, target
from bench.harness.turns import in_turn
from bench.harness.worker import BenchError
from bench.scenarios import loop, targets

BATCH_SHAPE = (8, 1024)
PACE = loop.Pace(saves=3, every=10)


def _drain_device(trainer: loop.Trainer) -> None:
    if trainer.device == "cuda":
        torch.cuda.synchronize()


def _idle_save(trainer: loop.Trainer, contender: Contender, save: int) -> dict[str, float]:
    trainer.step()
    system.wait_until_idle([os.getpid(), *contender.helper_pids()])
    start = time.perf_counter()
    contender.save(save)
    contender.fence()
    _drain_device(trainer)
    figures = {"staging_s": time.perf_counter() - start}
    contender.wait(save)
    return figures | ({"durable_s": time.perf_counter() - start} if contender.writes else {})


def _cold_restore_s(name: str, trainer: loop.Trainer, contender: Contender, save: int) -> float:
    """It leaves the contender open for more saves."""
    expected = {key: tensor.clone() for key, tensor in trainer.state.items()}
    for tensor in trainer.state.values():
        tensor.fill_(float("nan"))
    contender.release()
    system.drop_from_cache(contender.root)
    _drain_device(trainer)
    start = time.perf_counter()
    contender.restore(save)
    _drain_device(trainer)
    seconds = time.perf_counter() - start
    restored = workload.flat_state(trainer.model, trainer.optimizer)
    if not all(workload.same_bits(expected[key], restored[key]) for key in expected):
        raise BenchError(f"{name} restored the state wrongly")
    return seconds


def _measure_idle(
    root: Path, trainer: loop.Trainer, arena: loop.Arena, rounds: int, out: Samples
) -> None:
    """Saves with nothing else on the device, and one restore of the last."""
    savers = {name: each for name, each in arena.contenders.items() if name != loop.CONTROL}
    floor = CopyFloor(root, trainer.state, mmap.mmap(-1, 1))
    for number in range(rounds):
        record(out, "copy-floor", **_idle_save(trainer, floor, 0))
        for name in in_turn(list(savers), number):
            save = arena.next_save(name)
            record(out, name, **_idle_save(trainer, savers[name], save))
            loop.clear_after(savers[name], [save])
            if number == rounds - 1:
                record(out, name, cold_restore_s=_cold_restore_s(name, trainer, savers[name], save))


def _targets(samples: Samples) -> list[Target]:
    title = "GPU staging time, for 90% of the speed"
    found = targets.against(samples, title, "staging_s", 1.111, theirs="copy-floor")
    if ours := samples.get("ckptd-overlap"):
        share = median(ours["lost_s"]) / (PACE.every * median(ours["step_s"]))
        title = f"% of training lost with overlap, saving every {PACE.every} steps"
        found.append(target(title, 100 * share, 1, strict=True))
    return found


def measure(root: Path, options: Namespace, device: str = "cuda") -> Scenario:
    if device == "cuda" and not torch.cuda.is_available():
        raise SkippedError("torch finds no usable GPU")
    shape = BATCH_SHAPE if device == "cuda" else (1, loop.TOKENS)
    trainer = loop.Trainer(options.model, device, shape)
    with closing(loop.Arena(root, trainer, loop.Cores(spare=False), PACE)) as arena:
        for name in loop.entrants(options):
            arena.admit(name)
        samples = arena.measure(list(arena.contenders), options.short_rounds)
        _measure_idle(root, trainer, arena, options.rounds, samples)
    rows, columns = trainer.batch_shape
    heading = (
        f"{options.model} with fused AdamW ({trainer.raw_bytes / MIB:.0f} MiB) on "
        f"{torch.cuda.get_device_name() if device == 'cuda' else device}, {rows} x {columns} "
        f"tokens a step, saved every {PACE.every} steps.\nStaging, durable and restore are timed "
        "while it does not train. The floor is a bare copy to pinned memory."
    )
    return Scenario(heading, samples, _targets(samples), trainer.raw_bytes)

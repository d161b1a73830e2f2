"""What is measured. Contenders take turns, and the order rotates from round to round."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from . import system
from .worker import BenchError, Worker, timed_restore, timed_save
from .workload import LiveState

# Contender, then figure, then its samples.
Samples = dict[str, dict[str, list[float]]]


def _in_turn(workers: list[Worker], round_number: int) -> Iterator[Worker]:
    for place in range(len(workers)):
        yield workers[(place + round_number) % len(workers)]


def _record(samples: Samples, worker: Worker, **figures: float) -> None:
    for figure, value in figures.items():
        samples.setdefault(worker.name, {}).setdefault(figure, []).append(value)


def _save_once(worker: Worker, step: int, samples: Samples) -> None:
    worker.settle()
    helper_cpu_before = system.cpu_seconds(worker.helpers)
    cpu_before = system.cpu_seconds([worker.pid])
    stall_s, durable_s = worker.call(timed_save, step, watch=True)
    worker.settle()
    worker.sample_memory()

    if step == 0:
        if not worker.kind.is_floor:
            _record(samples, worker, first_stall_s=stall_s)
        return
    if worker.kind.has_stall:
        _record(samples, worker, steady_stall_s=stall_s)
    if worker.kind.writes:
        files = system.files_in(worker.call("folder", step))
        _record(samples, worker, durable_s=durable_s)
        _record(samples, worker, stored_bytes=sum(path.stat().st_size for path in files))
    if not worker.kind.is_floor:
        _record(samples, worker, trainer_cpu_s=system.cpu_seconds([worker.pid]) - cpu_before)
    if worker.helpers:
        helper_cpu_s = system.cpu_seconds(worker.helpers) - helper_cpu_before
        _record(samples, worker, daemon_cpu_s=helper_cpu_s)


def _clear_after(worker: Worker, step: int) -> None:
    """Leaves the next contender an idle disk and a free page cache."""
    if worker.kind.writes:
        if step > 0:
            shutil.rmtree(worker.call("folder", step - 1))
        os.sync()
        system.drop_from_cache(worker.call("folder", step))


def measure_saves(workers: list[Worker], live: LiveState, rounds: int, samples: Samples) -> None:
    """Each contender's first save (step 0), then `rounds` steady ones."""
    for worker in workers:
        worker.settle()
    resting_bytes = {worker: worker.trainer_bytes() for worker in workers}
    os.sync()
    for step in range(rounds + 1):
        print(f"saves, round {step} of {rounds}" if step else "first saves", file=sys.stderr)
        live.advance()
        for worker in _in_turn(workers, step):
            _save_once(worker, step, samples)
            _clear_after(worker, step)
    for worker in workers:
        if not worker.kind.is_floor:
            extra_bytes = max(0, worker.trainer_peak_bytes - resting_bytes[worker])
            _record(samples, worker, trainer_extra_bytes=extra_bytes)
        if worker.helpers:
            _record(samples, worker, daemon_peak_bytes=worker.helper_peak_bytes)


def _restore_once(worker: Worker, live: LiveState, step: int) -> float:
    live.scramble()
    worker.settle()
    seconds: float = worker.call(timed_restore, step)
    worker.call("release")
    if wrong := live.wrong_tensors():
        raise BenchError(f"{worker.name} restored {len(wrong)} tensors wrongly, such as {wrong[0]}")
    return seconds


def measure_restores(
    workers: list[Worker], live: LiveState, step: int, rounds: int, samples: Samples
) -> None:
    """Restores the last save, of `step`, into the live tensors: from disk, then from the cache."""
    workers = [worker for worker in workers if not worker.kind.is_floor]
    for worker in workers:
        worker.call("release")
    for round_number in range(rounds):
        print(f"restores, round {round_number + 1} of {rounds}", file=sys.stderr)
        for worker in _in_turn(workers, round_number):
            folder: Path = worker.call("folder", step)
            system.drop_from_cache(folder)
            _record(samples, worker, cold_restore_s=_restore_once(worker, live, step))
            system.read_into_cache(folder)
            _record(samples, worker, warm_restore_s=_restore_once(worker, live, step))
            system.drop_from_cache(folder)

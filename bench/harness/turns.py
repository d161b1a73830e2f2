"""Saves and restores beside an idle trainer. Contenders take turns, in an order that rotates."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from bench.harness import system
from bench.harness.results import Samples, record
from bench.harness.worker import (
    BenchError,
    Worker,
    timed_burst,
    timed_prepare,
    timed_restore,
    timed_save,
)
from bench.harness.workload import LiveState

Item = TypeVar("Item")


def in_turn(items: list[Item], round_number: int) -> Iterator[Item]:
    for place in range(len(items)):
        yield items[(place + round_number) % len(items)]


def _save_once(worker: Worker, step: int, samples: Samples) -> None:
    worker.settle()
    earlier = system.inodes_in(worker.root)
    helper_cpu_before = system.cpu_seconds(worker.helpers)
    cpu_before = system.cpu_seconds([worker.pid])
    stall_s, durable_s = worker.call(timed_save, step, watch=True)
    worker.settle()
    worker.sample_memory()

    if step == 0:
        if not worker.kind.is_floor:
            record(samples, worker.name, first_stall_s=stall_s)
        return
    if worker.kind.has_stall:
        record(samples, worker.name, stall_s=stall_s)
    if worker.kind.writes:
        new_bytes = system.bytes_added(worker.root, earlier)
        record(samples, worker.name, durable_s=durable_s, new_bytes=new_bytes)
        if worker.kind.self_contained:
            sizes = system.inodes_in(worker.call("folder", step)).values()
            record(samples, worker.name, stored_bytes=sum(sizes))
    if not worker.kind.is_floor:
        record(samples, worker.name, trainer_cpu_s=system.cpu_seconds([worker.pid]) - cpu_before)
    if worker.helpers:
        helper_cpu_s = system.cpu_seconds(worker.helpers) - helper_cpu_before
        record(samples, worker.name, daemon_cpu_s=helper_cpu_s)


def _clear_after(worker: Worker, step: int) -> None:
    """Leaves the next contender an idle disk and a free page cache."""
    if worker.kind.writes:
        if step > 0:
            worker.call("discard", step - 1)
        os.sync()
        system.drop_from_cache(worker.call("folder", step))


def measure_saves(
    workers: list[Worker], live: LiveState, last_step: int, samples: Samples, steady_from: int = 1
) -> None:
    """Each contender's `prepare`, its first save (step 0), and the steady ones."""
    for worker in workers:
        worker.call("helper_pids")  # all have started
    for worker in workers:
        worker.settle()
    resting_bytes = {worker: worker.trainer_bytes() for worker in workers}
    for worker in workers:
        if (seconds := worker.call(timed_prepare)) is not None:
            record(samples, worker.name, prepare_s=seconds)
            worker.settle()
    os.sync()
    for step in range(last_step + 1):
        print(f"saves, round {step} of {last_step}" if step else "first saves", file=sys.stderr)
        live.advance()
        for worker in in_turn(workers, step):
            _save_once(worker, step, {} if 0 < step < steady_from else samples)
            _clear_after(worker, step)
    for worker in workers:
        if not worker.kind.is_floor:
            extra_bytes = max(0, worker.trainer_peak_bytes - resting_bytes[worker])
            record(samples, worker.name, trainer_extra_bytes=extra_bytes)
        if worker.helpers:
            record(samples, worker.name, daemon_peak_bytes=worker.helper_peak_bytes)


def measure_bursts(workers: list[Worker], saves: int, rounds: int, samples: Samples) -> None:
    """After a first save that is not counted, `saves` in a row."""
    for round_number in range(rounds):
        print(f"bursts, round {round_number + 1} of {rounds}", file=sys.stderr)
        steps = range(1 + round_number * saves, 1 + (round_number + 1) * saves)
        for worker in in_turn(workers, round_number):
            worker.settle()
            stall_s, period_s = worker.call(timed_burst, steps)
            record(samples, worker.name, stall_s=stall_s, period_s=period_s)
            worker.settle()
            for step in steps:
                _clear_after(worker, step)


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
        for worker in in_turn(workers, round_number):
            folder: Path = worker.call("folder", step)
            system.drop_from_cache(folder)
            record(samples, worker.name, cold_restore_s=_restore_once(worker, live, step))
            system.read_into_cache(folder)
            record(samples, worker.name, restore_s=_restore_once(worker, live, step))
            system.drop_from_cache(folder)

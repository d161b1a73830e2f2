"""Training time lost per checkpoint, in a real loop.

The contenders take turns on one module and optimizer. A turn runs from a save until the end of the
first step by which that save is durable. What it lost is its time, less that of as many steps
without a save, which are taken just before and after it.

The buffers of all the contenders would not fit in memory together. So each peer first runs a heat
alone, and the best at loss and the best at stall go on to a final, interleaved with ckptd.
"""

import ctypes
import gc
import itertools
import mmap
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

from bench.contenders.floors import BackgroundWrite
from bench.contenders.registry import CONTENDERS, PEERS
from bench.contenders.standard import Contender
from bench.harness import system, workload
from bench.harness.results import MIB, Samples, Scenario, SkippedError, record
from bench.harness.turns import in_turn
from bench.harness.worker import TIMEOUT_S, BenchError
from bench.scenarios import targets

TOKENS = 32
CONTROL = "no save"
FLOOR = "bare write"
CONTROL_STEPS = 3
BASELINE_STEPS = 2  # on each side of a turn
HEAT_ROUNDS = 2
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


class Trainer:
    def __init__(self, model_name: str, device: str, batch_shape: tuple[int, int]) -> None:
        torch.manual_seed(0)
        model, self._tokens = workload.model_and_tokens(model_name)
        self.device = device
        self.model = model.to(device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.batch_shape = (batch_shape[0], min(batch_shape[1], model.config.n_positions))
        for _ in range(2):
            self.step()
        self.state = workload.flat_state(self.model, self.optimizer)
        self.raw_bytes = sum(tensor.nbytes for tensor in self.state.values())

    def drain(self) -> None:
        """Waits for training's own stream, and not for a copy on another."""
        if self.device == "cuda":
            torch.cuda.current_stream().synchronize()

    def step(self, fence: Callable[[], None] = lambda: None) -> float:
        """Returns the seconds spent in the fence."""
        count = self.batch_shape[0] * self.batch_shape[1]
        start = int(torch.randint(len(self._tokens) - count, ()))
        batch = self._tokens[start : start + count].view(self.batch_shape).to(self.device)
        self.model(batch, labels=batch).loss.backward()
        reached = time.perf_counter()
        fence()
        fence_s = time.perf_counter() - reached
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.drain()
        return fence_s

    def timed_steps(self) -> list[float]:
        seconds = []
        for _ in range(BASELINE_STEPS):
            start = time.perf_counter()
            self.step()
            seconds.append(time.perf_counter() - start)
        return seconds


class NoSave(Contender):
    """Goes through a turn without saving. What it seems to lose is the noise."""

    def save(self, step: int) -> None:
        pass

    def wait(self, step: int) -> None:
        pass

    def discard(self, step: int) -> None:
        pass

    def watch(self, steps: list[int]) -> Callable[[], bool]:
        answers = iter([False] * (CONTROL_STEPS - 1))
        return lambda: next(answers, True)


class Cores:
    """With a spare core, training has one core and all else the rest, except inside `save`."""

    def __init__(self, spare: bool) -> None:
        self._spare = spare
        self._all = sorted(os.sched_getaffinity(0))
        self.threads = torch.get_num_threads()
        if spare:
            torch.set_num_threads(1)
            os.environ["OMP_NUM_THREADS"] = str(len(self._all) - 1)  # for writer processes

    @contextmanager
    def shared(self, helpers: list[int], torch_too: bool = True) -> Iterator[None]:
        """Training stands still inside `save`, so a copy there may use every core."""
        if not self._spare:
            yield
            return
        pids = [os.getpid(), *helpers]
        system.confine(pids, self._all)
        torch.set_num_threads(self.threads if torch_too else 1)
        yield
        torch.set_num_threads(1)
        system.confine(pids, self._all[1:], but_this_thread=True)
        os.sched_setaffinity(0, self._all[:1])


@dataclass(frozen=True)
class Pace:
    """A turn has so many saves, so many steps apart."""

    saves: int = 1
    every: int = 1


@dataclass(frozen=True)
class Turn:
    seconds: float
    steps: int
    stall_s: float


def _keep_freed_memory() -> None:
    """As a GPU's allocator does. Faulting the gradients in anew is the noisiest part of a step."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)


def _take_turn(
    trainer: Trainer, contender: Contender, cores: Cores, saves: list[int], every: int
) -> Turn:
    helpers = contender.helper_pids()
    start, steps, stall_s = time.perf_counter(), 0, 0.0
    for save in saves:
        with cores.shared(helpers):
            called = time.perf_counter()
            contender.save(save)
            stall_s += time.perf_counter() - called
            if save == saves[-1]:
                has_ended = contender.watch(saves)
        stall_s += trainer.step(contender.fence)
        for _ in range(every - 1):
            trainer.step()
        steps += every
    while not has_ended():
        if time.perf_counter() - start > TIMEOUT_S:
            raise BenchError(f"a save in {contender.root} did not end in {TIMEOUT_S} s")
        trainer.step()
        steps += 1
    seconds = time.perf_counter() - start
    return Turn(seconds + _late_cpu_s(contender, saves[-1]), steps, stall_s / len(saves))


def _late_cpu_s(contender: Contender, save: int) -> float:
    """What its processes still do after the turn is charged to it in full."""
    helpers = contender.helper_pids()
    before_s = system.cpu_seconds(helpers)
    contender.wait(save)  # raises what went wrong
    system.wait_until_idle([os.getpid(), *helpers])
    return system.cpu_seconds(helpers) - before_s


def clear_after(contender: Contender, saves: list[int]) -> None:
    """Keeps the last save, as a job would, and leaves an idle disk and a free page cache."""
    for save in saves:
        if save > 0:
            contender.discard(save - 1)
    os.sync()
    system.drop_from_cache(contender.root)


class Arena:
    """The contenders that are open, around one trainer."""

    def __init__(self, root: Path, trainer: Trainer, cores: Cores, pace: Pace) -> None:
        self.contenders: dict[str, Contender] = {}
        self._root, self._trainer, self._cores, self._pace = root, trainer, cores, pace
        self._saves: dict[str, Iterator[int]] = {}

    def next_save(self, name: str) -> int:
        return next(self._saves[name])

    def admit(self, name: str) -> None:
        """Its first save is not counted. Its pools start there, and see the whole machine."""
        trainer = self._trainer
        kind = {**CONTENDERS, CONTROL: NoSave, FLOOR: BackgroundWrite}[name]
        objects = {"model": trainer.model, "optimizer": trainer.optimizer}
        (self._root / name).mkdir()
        with self._cores.shared([], torch_too=False):
            contender = kind(self._root / name, trainer.state, mmap.mmap(-1, 1), objects)
            self.contenders[name], self._saves[name] = contender, itertools.count(1)
            contender.prepare()
            contender.save(0)
            contender.fence()
            contender.wait(0)
            system.wait_until_idle([os.getpid(), *contender.helper_pids()])
        clear_after(contender, [0])

    def keep_only(self, names: Collection[str | None]) -> None:
        for name in [name for name in self.contenders if name not in names]:
            self.contenders.pop(name).close()
            gc.unfreeze()
            gc.collect()
            system.trim_heap()

    def close(self) -> None:
        self.keep_only(())

    def _measure_turn(self, name: str, before: list[float], samples: Samples) -> list[float]:
        """Takes the times of the steps before it, and returns those of the steps after it."""
        contender = self.contenders[name]
        saves = [self.next_save(name) for _ in range(self._pace.saves)]
        earlier = system.inodes_in(contender.root)
        turn = _take_turn(self._trainer, contender, self._cores, saves, self._pace.every)
        new_bytes = system.bytes_added(contender.root, earlier) / len(saves)
        clear_after(contender, saves)
        after = self._trainer.timed_steps()
        step_s = median(before + after)
        lost_s = (turn.seconds - turn.steps * step_s) / len(saves)
        record(samples, name, lost_s=lost_s, turn_steps=turn.steps, step_s=step_s)
        if name not in (CONTROL, FLOOR):
            record(samples, name, stall_s=turn.stall_s, new_bytes=new_bytes)
        return after

    def measure(self, names: list[str], rounds: int) -> Samples:
        gc.freeze()  # a full collection would pass for a loss
        samples: Samples = {}
        self._trainer.step()
        baseline = self._trainer.timed_steps()
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}: {', '.join(names)}", file=sys.stderr)
            for name in in_turn(names, number):
                baseline = self._measure_turn(name, baseline, samples)
        return samples


def _heats_and_final(arena: Arena, names: list[str], rounds: int) -> Samples:
    """A finalist's figures are those of the final alone."""
    samples: Samples = {}
    for name in [name for name in names if name in PEERS]:
        arena.admit(name)
        samples |= arena.measure([name], min(HEAT_ROUNDS, rounds))
        arena.keep_only({targets.best_peer(samples, figure) for figure in ("lost_s", "stall_s")})
    for name in names:
        if name not in PEERS:
            arena.admit(name)
    samples |= arena.measure(list(arena.contenders), rounds)
    return {name: samples[name] for name in names}


def entrants(options: Namespace) -> list[str]:
    return [*(name for name in options.contenders if not CONTENDERS[name].is_floor), CONTROL]


def measure(root: Path, options: Namespace, spare: bool) -> Scenario:
    if spare and system.CPUS < 2:
        raise SkippedError("there is only one core")
    _keep_freed_memory()
    cores = Cores(spare)
    trainer = Trainer(options.model, "cpu", (1, TOKENS))
    with closing(Arena(root, trainer, cores, Pace())) as arena:
        floors = [FLOOR] if spare and "write-floor" in options.contenders else []
        samples = _heats_and_final(arena, entrants(options) + floors, options.loop_rounds)
    where = "one core, and background work on the rest" if spare else f"{cores.threads} threads"
    heading = (
        f"{options.model} with fused AdamW ({trainer.raw_bytes / MIB:.0f} MiB) trains on {TOKENS} "
        f"tokens a step, on {where}.\nThe stall is `save` plus the fence. What '{CONTROL}' loses "
        "is the noise."
    )
    if floors:
        heading += f" What '{FLOOR}' loses is the price of the disk's work alone."
    found = targets.spare_core(samples) if spare else targets.no_spare_core(samples)
    return Scenario(heading, samples, found, trainer.raw_bytes)

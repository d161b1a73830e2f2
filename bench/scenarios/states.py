"""The scenarios in which every contender saves one shared state, from a process of its own."""

import os
import sys
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from safetensors.torch import load_file

from bench.contenders.registry import CONTENDERS
from bench.harness import processes, turns, workload
from bench.harness.results import MIB, Samples, Scenario
from bench.harness.worker import Worker
from bench.harness.workload import LiveState, State
from bench.scenarios import targets

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ckptd" / "bench"
LORA_STEPS = 3
BURST_SAVES = 4


def trained_state(options: Namespace, lora: bool = False) -> State:
    steps = min(options.steps, LORA_STEPS) if lora else options.steps
    path = workload.cached_state_path(CACHE, options.model, steps, lora)
    if not path.exists():
        print(f"training {options.model} for {steps} steps, once; kept in {path}", file=sys.stderr)
        processes.forked(workload.train, options.model, steps, lora, path)
    return load_file(path)


@contextmanager
def _workers(root: Path, names: list[str], live: LiveState) -> Iterator[list[Worker]]:
    with closing(live), ExitStack() as stack:
        workers = [
            stack.enter_context(closing(Worker(name, root / name, live.layout)))
            for name in names
            if not CONTENDERS[name].needs_loop
        ]
        for worker in workers:
            stack.callback(worker.hang_up)  # so that they all end at once
        yield workers


def _in_order(samples: Samples) -> Samples:
    return {name: samples[name] for name in CONTENDERS if name in samples}


def _size_of(live: LiveState) -> str:
    return f"{live.raw_bytes / MIB:.0f} MiB in {len(live.layout.tensors)} tensors"


def _compare(
    root: Path, options: Namespace, live: LiveState, rounds: tuple[int, int], steady_from: int = 1
) -> Samples:
    samples: Samples = {}
    save_rounds, restore_rounds = rounds
    last_step = steady_from + save_rounds - 1
    with _workers(root, options.contenders, live) as workers:
        turns.measure_saves(workers, live, last_step, samples, steady_from)
        turns.measure_restores(workers, live, last_step, restore_rounds, samples)
    return _in_order(samples)


def training(root: Path, options: Namespace) -> Scenario:
    live = LiveState(trained_state(options))
    samples = _compare(root, options, live, (options.rounds, options.restore_rounds))
    heading = f"{options.model} with AdamW after {options.steps} steps: {_size_of(live)}"
    return Scenario(heading, samples, targets.training(samples, live.raw_bytes), live.raw_bytes)


def tenth(root: Path, options: Namespace) -> Scenario:
    live = LiveState(workload.tenth_of(trained_state(options)))
    samples = _compare(root, options, live, (options.short_rounds, options.short_rounds))
    heading = f"A tenth of each tensor of {options.model} with AdamW: {_size_of(live)}"
    return Scenario(heading, samples, [], live.raw_bytes)


def bf16(root: Path, options: Namespace) -> Scenario:
    live = LiveState(workload.bf16_weights(trained_state(options)))
    samples = _compare(root, options, live, (options.short_rounds, 1))
    found = targets.size(samples, "size of bf16 weights", live.raw_bytes, 0.68)
    heading = f"The weights of {options.model} in bf16: {_size_of(live)}"
    return Scenario(heading, samples, found, live.raw_bytes)


def _bytes_of(state: State, names: Collection[str]) -> int:
    return sum(state[name].nbytes for name in names)


def lora(root: Path, options: Namespace) -> Scenario:
    state = trained_state(options, lora=True)
    frozen = {name for name in state if "lora_" not in name}
    live = LiveState(state, frozen)
    base_bytes, trained_bytes = _bytes_of(state, frozen), _bytes_of(state, state.keys() - frozen)
    samples = _compare(root, options, live, (options.short_rounds, 1), steady_from=4)
    heading = (
        f"All of {options.model} with LoRA of rank {workload.LORA_RANK} and AdamW, from the fifth "
        f"save: {_size_of(live)}, of which {trained_bytes / MIB:.1f} MiB change"
    )
    found = targets.lora(samples, trained_bytes, base_bytes)
    return Scenario(heading, samples, found, live.raw_bytes)


def back_to_back(root: Path, options: Namespace) -> Scenario:
    live = LiveState(trained_state(options))
    samples: Samples = {}
    names = [name for name in options.contenders if CONTENDERS[name].writes]
    with _workers(root, names, live) as workers:
        turns.measure_saves(workers, live, 0, {})
        turns.measure_bursts(workers, BURST_SAVES, options.burst_rounds, samples)
    samples.get("write-floor", {}).pop("stall_s", None)
    heading = (
        f"{BURST_SAVES} saves of {_size_of(live)}, with only one pass that changes every value "
        "before each.\nBoth figures are per save; the period runs until all are durable."
    )
    return Scenario(heading, _in_order(samples), [])

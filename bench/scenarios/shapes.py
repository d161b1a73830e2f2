"""States whose cost is not in their bytes: a small one, very many tensors, and other strides.

The contenders take turns in one process, where the garbage collector runs as in any trainer.
"""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

import ckptd

from bench.harness import system
from bench.harness.results import Samples, Scenario, ratio_target
from bench.harness.worker import BenchError

PAUSE_S = 0.02  # lets the daemon fall idle before the next contender's turn
SMALL_STATE_ROUNDS = 50
FEW_TENSORS = 10_000
TENSOR_ELEMENTS = 256
CONVOLUTIONS = 32
CHANNELS = 384

# Saves that step. Returns the seconds until training could go on, and until the save is durable.
Saver = Callable[[int], tuple[float, float]]


def _with_ckptd(checkpointer: ckptd.Checkpointer, state: Any) -> Saver:
    def save(step: int) -> tuple[float, float]:
        start = time.perf_counter()
        checkpointer.save(step, state)
        returned = time.perf_counter()
        checkpointer.wait()
        return returned - start, time.perf_counter() - start

    return save


def _with_torch(root: Path, plain_state: Callable[[], Any]) -> Saver:
    def save(step: int) -> tuple[float, float]:
        path = root / f"step-{step}.pt"
        start = time.perf_counter()
        torch.save(plain_state(), path)
        returned = time.perf_counter()
        system.sync(path, root)
        return returned - start, time.perf_counter() - start

    return save


def _take_turns(savers: dict[str, Saver], rounds: int, advance: Callable[[], object]) -> Samples:
    """Each one's first save, then `rounds` steady ones, in an order that rotates."""
    samples: Samples = {
        name: {"first_stall_s": [], "stall_s": [], "durable_s": []} for name in savers
    }
    names = list(savers)
    for step in range(rounds + 1):
        advance()
        for place in range(len(names)):
            name = names[(place + step) % len(names)]
            time.sleep(PAUSE_S)
            stall_s, durable_s = savers[name](step)
            samples[name]["stall_s" if step else "first_stall_s"].append(stall_s)
            if step:
                samples[name]["durable_s"].append(durable_s)
            else:
                system.wait_until_idle([os.getpid()])  # the second slot is being warmed
    return samples


def small_state(root: Path) -> Scenario:
    model = torch.nn.Sequential(*(torch.nn.Linear(102, 102) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters())

    def train_step() -> None:
        model(torch.randn(16, 102)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def plain_state() -> dict[str, Any]:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    with ckptd.Checkpointer(root / "run") as checkpointer:
        savers = {
            "ckptd": _with_ckptd(checkpointer, {"model": model, "optimizer": optimizer}),
            "torch.save": _with_torch(root, plain_state),
        }
        samples = _take_turns(savers, SMALL_STATE_ROUNDS, train_step)
    size_bytes = 3 * sum(parameter.nbytes for parameter in model.parameters())
    name = "stall of a small state / torch.save"
    return Scenario(
        f"A module of eight layers with AdamW, {size_bytes / 1e6:.2f} MB, after each training step",
        samples,
        [ratio_target(name, samples["ckptd"], samples["torch.save"], "stall_s", 1)],
    )


def _convolutions(count: int, memory_format: torch.memory_format) -> dict[str, Any]:
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Conv2d(CHANNELS, CHANNELS, 3) for _ in range(count)))
    for parameter in model.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.to(memory_format=memory_format)
        parameter.grad = torch.randn_like(parameter)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}


def channels_last(root: Path, scale: float, rounds: int) -> Scenario:
    count = max(1, round(CONVOLUTIONS * scale))
    formats = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
    states = {f"ckptd, {name}": _convolutions(count, each) for name, each in formats.items()}

    def advance() -> None:
        for state in states.values():
            state["optimizer"].step()

    with ExitStack() as stack:
        savers = {
            name: _with_ckptd(stack.enter_context(ckptd.Checkpointer(root / name, 1)), state)
            for name, state in states.items()
        }
        samples = _take_turns(savers, rounds, advance)
    plain, turned = samples.values()
    size_bytes = 3 * sum(each.nbytes for each in states["ckptd, contiguous"]["model"].parameters())
    return Scenario(
        f"{count} convolutions with AdamW, {size_bytes / 2**20:.0f} MiB, in two memory formats",
        samples,
        [ratio_target("stall of channels_last / contiguous", turned, plain, "stall_s", 1.1)],
    )


def _timed_restore(run: Path, state: dict[str, torch.Tensor]) -> float:
    tensors = list(state.values())
    expected = torch.stack(tensors)
    for tensor in tensors:
        tensor.zero_()
    with ckptd.Checkpointer(run) as checkpointer:
        start = time.perf_counter()
        checkpointer.restore(state)
        seconds = time.perf_counter() - start
    if not torch.equal(torch.stack(tensors), expected):
        raise BenchError(f"ckptd restored {len(tensors)} tensors wrongly")
    return seconds


def many_tensors(root: Path, scale: float, rounds: int, restore_rounds: int) -> Scenario:
    count = max(1, round(FEW_TENSORS * scale))
    few, many, peer = f"ckptd, {count:,}", f"ckptd, {10 * count:,}", f"torch.save, {count:,}"
    states = {
        name: {f"layers.{i}.weight": torch.randn(TENSOR_ELEMENTS) for i in range(size)}
        for name, size in ((few, count), (many, 10 * count))
    }
    runs = {few: root / "few", many: root / "many"}

    def advance() -> None:
        for state in states.values():
            torch._foreach_mul_(list(state.values()), 0.999)

    with ExitStack() as stack:
        savers = {peer: _with_torch(root, lambda: states[few])}
        for name, run in runs.items():
            savers[name] = _with_ckptd(stack.enter_context(ckptd.Checkpointer(run)), states[name])
        samples = _take_turns(savers, rounds, advance)
    for _ in range(restore_rounds):
        for name, run in runs.items():
            system.read_into_cache(next(run.glob(f"*-step-{rounds}")))
            samples[name].setdefault("restore_s", []).append(_timed_restore(run, states[name]))

    against_peer = f"stall of {count:,} tensors / torch.save"
    growth = {"stall_s": "stall", "durable_s": "durable", "restore_s": "warm restore"}
    return Scenario(
        f"A dict of so many tensors of {4 * TENSOR_ELEMENTS} bytes",
        samples,
        [
            ratio_target(against_peer, samples[few], samples[peer], "stall_s", 1, strict=True),
            *(
                ratio_target(
                    f"{title} of {10 * count:,} tensors / {count:,}",
                    samples[many],
                    samples[few],
                    figure,
                    12,
                )
                for figure, title in growth.items()
            ),
        ],
    )

"""A loop with no framework: ckptd's own save, and the two stock calls with ours in their place."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch

import ckptd

from bench.adapters.stalls import NATIVE
from bench.adapters.stopwatch import Stopwatch
from bench.harness import workload


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    model(input_ids=batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train(way: str, model: torch.nn.Module, batch: torch.Tensor, stopwatch: Stopwatch) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    state, path = {"model": model, "optimizer": optimizer}, stopwatch.folder / "last"

    def dicts() -> dict[str, Any]:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    flat = functools.partial(workload.flat_state, model, optimizer)
    saves: dict[str, Callable[[int], Any]] = {
        "torch.save": lambda _: torch.save(dicts(), path),
        "ckptd.torch_save": lambda _: ckptd.torch_save(dicts(), path),
        "save_file": lambda _: safetensors.torch.save_file(flat(), path),
        "ckptd.save_safetensors": lambda _: ckptd.save_safetensors(flat(), path),
    }
    with contextlib.ExitStack() as stack:
        if way == NATIVE:
            ckpt = stack.enter_context(ckptd.Checkpointer(stopwatch.folder, keep_last=1))
            ckpt.prepare(state)
            saves[NATIVE] = lambda number: ckpt.save(number, state)
        for number in range(stopwatch.saves):
            step(model, optimizer, batch)
            stopwatch.start()
            ticket = saves[way](number)
            stopwatch.stop(ticket and ticket.wait)
            path.unlink(missing_ok=True)  # neither side pays for freeing an older file

"""`Accelerator.save_state`, alone and in a capture, beside a save of the Accelerator."""

import contextlib

import torch
from accelerate import Accelerator

import ckptd

from bench.adapters import plain
from bench.adapters.stalls import OWN_FORMAT, STOCK
from bench.adapters.stopwatch import Stopwatch


def train(way: str, model: torch.nn.Module, batch: torch.Tensor, stopwatch: Stopwatch) -> None:
    accelerator = Accelerator(cpu=True)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    state, ckpt = {"accelerator": accelerator}, None
    with contextlib.ExitStack() as stack:
        if way != STOCK:
            ckpt = stack.enter_context(ckptd.Checkpointer(stopwatch.folder, keep_last=1))
            ckpt.prepare(state)
        for step in range(stopwatch.saves):
            plain.step(model, optimizer, batch)
            scheduler.step()
            with stopwatch.timing(ckpt.wait if ckpt else None):
                if ckpt is None:
                    accelerator.save_state(str(stopwatch.folder / str(step)))
                elif way == OWN_FORMAT:
                    ckpt.save(step, state)
                else:
                    with ckpt.capture(step) as folder:
                        accelerator.save_state(folder)

"""`Accelerator.save_state`, beside a save of the Accelerator."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import ckptd

from bench.adapters.stalls import Savers


@contextlib.contextmanager
def savers(root: Path, model: torch.nn.Module, batch: torch.Tensor) -> Iterator[Savers]:
    accelerator = Accelerator(cpu=True)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    state, stock_folder = {"accelerator": accelerator}, root / "stock"
    try:
        with ckptd.Checkpointer(root / "ckptd", keep_last=1) as ckpt:
            ckpt.prepare(state)
            accelerator.backward(model(input_ids=batch, labels=batch).loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

            def settle() -> None:
                ckpt.wait()
                shutil.rmtree(stock_folder, ignore_errors=True)

            yield Savers(
                "save_state",
                lambda step: accelerator.save_state(str(stock_folder / str(step))),
                lambda step: ckpt.save(step, state),
                settle,
            )
    finally:
        accelerator.free_memory()
        AcceleratorState._reset_state(reset_partial_state=True)

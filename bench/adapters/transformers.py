"""Transformers' Trainer: `_save_checkpoint`, which the training loop calls at each `save_steps`."""

import contextlib
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from ckptd.adapters.transformers import Trainer

from bench.adapters.stalls import Savers


def _trainer(kind: Any, folder: Path, model: torch.nn.Module, batch: torch.Tensor) -> Any:
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=1,
        save_strategy="no",
        save_total_limit=2,
        optim="adamw_torch",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = kind(model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in batch])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _save(trainer: Any, step: int) -> None:
    trainer.state.global_step = step
    trainer._save_checkpoint(trainer.model_wrapped, None)


@contextlib.contextmanager
def savers(root: Path, model: torch.nn.Module, batch: torch.Tensor) -> Iterator[Savers]:
    ours = _trainer(Trainer, root / "ckptd", model, batch)
    ours.train()
    stock = _trainer(transformers.Trainer, root / "stock", model, batch)
    stock.optimizer, stock.lr_scheduler, stock.state = ours.optimizer, ours.lr_scheduler, ours.state

    with ours.checkpointer as checkpointer:
        # As `train` does before its first step, when it is to save.
        checkpointer.prepare(ours._checkpoint_state(only_model=False))

        def settle() -> None:
            checkpointer.wait()
            for folder in (root / "stock").iterdir():
                shutil.rmtree(folder)

        yield Savers("Trainer", partial(_save, stock), partial(_save, ours), settle)

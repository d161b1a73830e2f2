"""`Trainer.fit` with a `ModelCheckpoint`, under Lightning's own plug-in and under ours."""

import logging
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from ckptd.adapters.lightning import CheckpointIO

from bench.adapters.stalls import OWN_FORMAT, STOCK
from bench.adapters.stopwatch import Stopwatch


class _Module(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self.model(batch, labels=batch).loss
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def train(way: str, model: torch.nn.Module, batch: torch.Tensor, stopwatch: Stopwatch) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    ours = None if way == STOCK else CheckpointIO(format="ckptd" if way == OWN_FORMAT else "stock")

    class Timing(lightning.Callback):
        """Lightning calls a ModelCheckpoint after the other callbacks."""

        def on_train_batch_end(self, *_: Any) -> None:
            stopwatch.start()

        def on_train_batch_start(self, *_: Any) -> None:
            stopwatch.stop(ours.wait if ours else None)

    trainer = lightning.Trainer(
        plugins=ours,
        callbacks=[Timing(), ModelCheckpoint(stopwatch.folder, every_n_train_steps=1)],
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    steps = list(batch) * (stopwatch.saves + 1)  # a save is timed up to the next step
    trainer.fit(_Module(model), torch.utils.data.DataLoader(steps))  # type: ignore[arg-type]

"""`Trainer.save_checkpoint` with Lightning's own plug-in and with ours."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import lightning
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from ckptd.adapters.lightning import CheckpointIO

from bench.adapters.stalls import Savers


class _Module(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self.model(batch, labels=batch).loss
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


@contextlib.contextmanager
def savers(root: Path, model: torch.nn.Module, batch: torch.Tensor) -> Iterator[Savers]:
    ours, stock, stock_path = CheckpointIO(), TorchCheckpointIO(), root / "stock" / "last.ckpt"
    trainer = lightning.Trainer(
        plugins=[ours], accelerator="cpu", max_steps=1, barebones=True, default_root_dir=root
    )
    trainer.fit(_Module(model), torch.utils.data.DataLoader(list(batch)))  # type: ignore[arg-type]

    def save(plugin: CheckpointIO | TorchCheckpointIO, path: Path) -> None:
        trainer.strategy.checkpoint_io = plugin
        trainer.save_checkpoint(path, weights_only=False)

    def settle() -> None:
        ours.wait()
        stock_path.unlink(missing_ok=True)

    try:
        with ours.background():  # as inside fit
            yield Savers(
                "TorchCheckpointIO",
                lambda _: save(stock, stock_path),
                lambda _: save(ours, root / "ckptd" / "last.ckpt"),
                settle,
            )
    finally:
        ours.teardown()

"""Trains a small classifier with Lightning. Run it again with more epochs, and it resumes.

It leaves the two best checkpoints and last.ckpt, each a file that `torch.load` reads.
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from ckptd.adapters.lightning import CheckpointIO, load_from_checkpoint


class Classifier(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(8, width), torch.nn.ReLU(), torch.nn.Linear(width, 2)
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=5)
    given = parser.parse_args()

    torch.manual_seed(0)
    points = torch.randn(256, 8)
    loader = DataLoader(TensorDataset(points, (points.sum(1) > 0).long()), 32, shuffle=True)

    saver = ModelCheckpoint(given.folder, monitor="loss", save_top_k=2, save_last=True)
    trainer = lightning.Trainer(
        plugins=[CheckpointIO()], callbacks=[saver], max_epochs=given.epochs, logger=False
    )
    trainer.fit(Classifier(width=32), loader, ckpt_path="last")

    best = load_from_checkpoint(Classifier, saver.best_model_path)
    print(f"best: {saver.best_model_path}, with {best.hparams}")


if __name__ == "__main__":
    main()

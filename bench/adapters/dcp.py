"""`dcp.save` with a FileSystemWriter, and with ckptd's Writer."""

import contextlib
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import StorageWriter

from ckptd.adapters import dcp

from bench.adapters.stalls import Savers


@contextlib.contextmanager
def savers(root: Path, model: torch.nn.Module, batch: torch.Tensor) -> Iterator[Savers]:
    optimizer = torch.optim.AdamW(model.parameters())
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    def save_with(writer: StorageWriter) -> None:
        weights, moments = get_state_dict(model, optimizer)
        save({"model": weights, "optimizer": moments}, storage_writer=writer)

    def settle() -> None:
        dcp.wait()
        shutil.rmtree(root / "stock", ignore_errors=True)

    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        stack.callback(dcp.close)
        yield Savers(
            "dcp.save",
            lambda step: save_with(FileSystemWriter(root / "stock" / f"step-{step}")),
            lambda step: save_with(dcp.Writer(root / "ours" / f"step-{step}", keep_last=1)),
            settle,
        )

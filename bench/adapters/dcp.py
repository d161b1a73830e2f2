"""`dcp.save` with the stock writer and with ours."""

import contextlib
import warnings
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import save

from ckptd.adapters import dcp

from bench.adapters import plain
from bench.adapters.stalls import STOCK
from bench.adapters.stopwatch import Stopwatch


def train(way: str, model: torch.nn.Module, batch: torch.Tensor, stopwatch: Stopwatch) -> None:
    optimizer = torch.optim.AdamW(model.parameters())

    def state() -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments}

    def writer(step: int) -> Any:
        path = stopwatch.folder / f"step-{step}"
        return FileSystemWriter(path) if way == STOCK else dcp.Writer(path, keep_last=1)

    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        stack.callback(dcp.close)
        if way != STOCK:
            writer(0).prepare(state())
        for step in range(stopwatch.saves):
            plain.step(model, optimizer, batch)
            with stopwatch.timing(None if way == STOCK else dcp.wait):
                save(state(), storage_writer=writer(step))

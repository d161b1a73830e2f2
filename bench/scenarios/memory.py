"""The memory that restoring in place takes. One process saves, and a fresh one restores."""

import gc
import math
import os
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

import ckptd

from bench.harness import system
from bench.harness.results import MIB, Scenario, target
from bench.harness.worker import BenchError

FULL_WIDTH = 768  # with twelve layers and AdamW's two moments, 1.5 GB
LIMIT_MIB = 256


def trainer(scale: float, seed: int) -> dict[str, Any]:
    """A module shaped like GPT-2, and its AdamW after one step on random gradients."""
    torch.manual_seed(seed)
    width = math.ceil(FULL_WIDTH * math.sqrt(scale))
    layers = (nn.TransformerEncoderLayer(width, 1, 4 * width) for _ in range(12))
    model = nn.Sequential(nn.Embedding(68 * width, width), *layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def tensors_of(state: dict[str, Any]) -> list[torch.Tensor]:
    return [
        tensor.detach()
        for parameter in state["model"].parameters()
        for tensor in (parameter, *state["optimizer"].state[parameter].values())
    ]


def checksums_of(state: dict[str, Any]) -> list[int]:
    return [zlib.crc32(tensor.numpy().data) for tensor in tensors_of(state)]


def _give_back_free_memory() -> None:
    """Or the restore could reuse it unseen."""
    gc.collect()
    system.trim_heap()


def save(root: Path, scale: float) -> list[int]:
    state = trainer(scale, seed=0)
    with ckptd.Checkpointer(root / "run") as checkpointer:
        checkpointer.save(1, state)
    return checksums_of(state)


def restore(root: Path, scale: float, checksums: list[int]) -> Scenario:
    """The peak is the kernel's high-water mark, so that no spike is missed."""
    state = trainer(scale, seed=1)
    _give_back_free_memory()
    system.reset_peak_memory()
    resting_bytes = system.own_bytes("VmRSS")
    with ckptd.Checkpointer(root / "run") as checkpointer:
        checkpointer.restore(state)
        system.wait_until_idle([os.getpid()])
        peak_bytes = system.own_bytes("VmHWM") - resting_bytes
    if checksums_of(state) != checksums:
        raise BenchError("ckptd restored the module or its optimizer wrongly")

    size = f"{sum(tensor.nbytes for tensor in tensors_of(state)) / 1e9:.2f} GB"
    peak_mib = peak_bytes / MIB
    return Scenario(
        f"Extra resident memory to restore {size} into a module and an AdamW that has state.\n"
        "The page cache is left out.",
        {"ckptd": {"peak_bytes": [peak_bytes]}},
        [target(f"peak extra MiB to restore {size}", peak_mib, LIMIT_MIB, strict=True)],
    )

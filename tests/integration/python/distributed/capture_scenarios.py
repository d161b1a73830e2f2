"""Four ranks on two nodes capture their own torch.save calls."""

import os

import torch
import torch.distributed as dist

import ckptd

from distributed.outcomes import outcome


def weights(step, rank):
    return torch.full((3000,), 10.0 * step + rank)


def _capture(ckpt, step, writers=(0, 1, 3), failing=None):
    rank = dist.get_rank()
    with ckpt.capture(step, f"checkpoint-{step}") as folder:
        if rank in writers:
            os.makedirs(f"{folder}/ranks", exist_ok=True)
            torch.save(weights(step, rank), f"{folder}/ranks/{rank}.pt")
        if rank == failing:
            raise KeyError("no tokenizer")
    ckpt.last_capture.wait()
    return folder


def captures(folder):
    run = folder / "captures"
    with ckptd.Checkpointer(run, keep_last=2, timeout=60) as ckpt:
        results = {
            "first": outcome(ckpt.restore_path),
            "folders": [_capture(ckpt, step) for step in (1, 2)],
            "raising": outcome(_capture, ckpt, 3, failing=1),
            "empty": outcome(_capture, ckpt, 4, writers=()),
            "afterwards": outcome(_capture, ckpt, 5),
        }
    dist.barrier()
    if dist.get_rank() == 0:
        os.truncate(run / "checkpoint-5/ranks/3.pt", 100)
    dist.barrier()
    with ckptd.Checkpointer(run, timeout=60) as ckpt:
        return results | {"resumed": outcome(ckpt.restore_path)}


SCENARIOS = (captures,)

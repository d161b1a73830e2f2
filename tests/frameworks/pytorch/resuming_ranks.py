"""Saves and restores under DDP and FSDP2, and compares with the run that went on."""

import sys

import torch
import torch.distributed as dist
from python_support import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptd

from distributed.training_worker import gathered


def build(kind, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.3), nn.Linear(7, 3))
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    torch.manual_seed(100 * seed + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer, "rng": ckptd.RngState()}


def train(state):
    for _ in range(2):
        state["model"](torch.randn(4, 5)).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


dist.init_process_group("gloo")
for kind in ("ddp", "fsdp"):
    with ckptd.Checkpointer(f"{sys.argv[1]}/{kind}", timeout=60) as ckpt:
        train(unbroken := build(kind, 0))
        ckpt.save(2, unbroken)
        train(unbroken)
        resumed = build(kind, 1)
        assert ckpt.restore(resumed) == 2
        train(resumed)
    assert_same(gathered(resumed), gathered(unbroken))
    print(f"{kind} resumed exactly", flush=True)
dist.barrier()
dist.destroy_process_group()

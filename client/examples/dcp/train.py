"""Trains a small network with torch.distributed.checkpoint, and resumes where it stopped.

python train.py runs/dcp
torchrun --nproc-per-node=2 train.py runs/dcp
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ckptd.adapters.dcp import Reader, Writer, close, latest


class Training:
    """DCP's usual Stateful wrapper."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        self.step = 0

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model, optimizer, self.step = state["model"], state["optimizer"], state["step"]
        set_state_dict(
            self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
        )

    def advance(self, rank: int) -> float:
        self.step += 1
        inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(self.step * 64 + rank))
        loss = (self.model(inputs) - inputs.sin()).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(loss.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 8))
    rank = 0
    group: Any = None
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
        rank, group = dist.get_rank(), dist.new_group(backend="gloo")  # for DCP's own thread
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    training = Training(model)

    if latest(options.run) is not None:
        load({"training": training}, storage_reader=Reader(options.run))
        print(f"resumed from step {training.step}")
    # This warms the slots, so that the first save is as fast as the rest.
    first = Writer(f"{options.run}/step-{training.step}", keep_last=3)
    first.prepare({"training": training}, process_group=group)
    while training.step < options.steps:
        loss = training.advance(rank)
        if training.step % 10 == 0:
            writer = Writer(f"{options.run}/step-{training.step}", keep_last=3)
            async_save({"training": training}, storage_writer=writer, process_group=group)
            print(f"step {training.step}: loss {loss:.6f}")
    close()  # raises if the last save has failed
    if group is not None:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

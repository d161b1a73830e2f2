"""Trains with dropout and shuffling, saving through DCP: RUN RESULT plain|ddp|fsdp ours|stock."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ckptd.adapters.dcp import Reader, Writer, latest

STEPS = 26
run, result, strategy, storage = sys.argv[1:]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.3), nn.Linear(7, 1))
data = torch.randn(40, 5)
rank, group = 0, None
if strategy != "plain":
    dist.init_process_group("gloo")
    rank, group = dist.get_rank(), dist.new_group(backend="gloo")
if strategy == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
if strategy == "fsdp":
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
torch.manual_seed(1 + rank)


def state(step):
    weights, moments = get_state_dict(model, optimizer)
    own = {f"rng{rank}": torch.get_rng_state()}
    return {"model": weights, "optimizer": moments, "scheduler": scheduler, "step": step, **own}


loaded = {"step": 0}
if storage == "ours" and latest(run) is not None:
    dcp.load(loaded := state(0), storage_reader=Reader(run))
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    torch.set_rng_state(loaded[f"rng{rank}"])
    print("resumed from", loaded["step"], flush=True)

for step in range(loaded["step"] + 1, STEPS + 1):
    batch = data[torch.randperm(len(data))[:8]]
    (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if storage == "ours":
        writer = Writer(f"{run}/step-{step}", keep_last=2, timeout=30)
        save = dcp.async_save if step % 2 else dcp.save
        save(state(step), storage_writer=writer, process_group=group)

final = [p.full_tensor() if strategy == "fsdp" else p for p in model.parameters()]
if rank == 0:
    torch.save([p.detach() for p in final], result)
if group is not None:
    dist.barrier()
    dist.destroy_process_group()

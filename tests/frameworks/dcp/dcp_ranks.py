"""Saves or loads several layouts on the ranks that it is given: ROOT save|load."""

import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from python_support import damage
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torchao.optim import AdamW8bit

import ckptd
from ckptd.adapters.dcp import Reader, Writer, close, latest

root, action = sys.argv[1:]
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (size,))
LAYOUTS = {
    "uneven": ((7, 3), Shard(0)),
    "one_row": ((1, 4), Shard(0)),
    "columns": ((2, 5), Shard(1)),
    "replicated": ((6,), Replicate()),
    "plain": ((300, 2), None),
    "also_plain": ((200, 3), None),
    "scalar": ((), None),
    "empty": ((0, 3), None),
}


def full(shape, scale):
    return (torch.arange(torch.Size(shape).numel()).reshape(shape) + 1.0) * scale


def state(scale, own=(rank,)):
    model = {
        name: distribute_tensor(full(shape, scale), mesh, [how]) if how else full(shape, scale)
        for name, (shape, how) in LAYOUTS.items()
    }
    model |= {"tied": model["plain"], "tied_row": model["one_row"]}
    mine = {f"rank{r}": {"seen": full((3,), scale * (r + 1)), "at": scale * (r + 1)} for r in own}
    return {"model": model, "scale": scale, **mine}


def check(reader, scale, own=(rank,), **options):
    dcp.load(loaded := state(0, own), storage_reader=reader, **options)
    torch.testing.assert_close(local(loaded), local(state(scale, own)), rtol=0, atol=0)


def local(tree):
    if isinstance(tree, dict):
        return {key: local(value) for key, value in tree.items()}
    return tree.to_local() if hasattr(tree, "to_local") else tree


def save_in_every_way():
    group = dist.new_group(backend="gloo")
    ways = [
        {},
        {"use_collectives": False},
        {"process_group": group},
        {"planner": dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)},
        {"planner": dcp.DefaultSavePlanner(enable_plan_caching=True)},
        {"planner": dcp.DefaultSavePlanner(enable_plan_caching=True)},
    ]
    for step, way in enumerate(ways, 1):
        dcp.save(state(step), storage_writer=Writer(f"{root}/sync/step-{step}"), **way)
        check(Reader(f"{root}/sync/step-{step}"), step)
        dcp.async_save(state(step), storage_writer=Writer(f"{root}/async/{step}"), **way).result()
        assert ckptd.steps(f"{root}/async")[-1] == step
        check(Reader(f"{root}/async"), step)
    assert latest(f"{root}/sync") == len(ways)


def save_alone():
    for collectives in (True, False):
        path = f"{root}/alone{rank}x/step-1"
        options = {"no_dist": True, "use_collectives": collectives}
        dcp.save({"w": full((2,), rank)}, storage_writer=Writer(path), **options)
        dcp.load(loaded := {"w": torch.ones(2)}, storage_reader=Reader(path), no_dist=True)
        assert torch.equal(loaded["w"], full((2,), rank))


def name_the_ranks_where_frames_do_not():
    run, world = f"{root}/named", {"process_group": dist.group.WORLD}
    with pytest.raises(dcp.CheckpointException, match="other ranks than the DCP call"):
        dcp.save(state(1), storage_writer=Writer(run, step=1, distributed=False))
    with mock.patch("ckptd.adapters.dcp._compat._variables", return_value={}):
        with pytest.raises(dcp.CheckpointException, match="give it process_group"):
            dcp.save(state(1), storage_writer=Writer(run, step=1))
        dcp.save(state(1), storage_writer=Writer(run, step=1, **world))
        check(Reader(run, **world), 1)
        dcp.async_save(state(2), storage_writer=Writer(run, step=2, **world)).result()
        check(Reader(run, **world), 2)
        with pytest.raises(dcp.CheckpointException, match="give it process_group"):
            check(Reader(run), 2)


def keep_plain_values_for_each_rank():
    dcp.save({"position": rank}, storage_writer=Writer(f"{root}/own"))
    dcp.load(loaded := {"position": None}, storage_reader=Reader(f"{root}/own"))
    assert loaded == {"position": rank}


def keep_tensors_that_differ_for_each_rank():
    def tensors(scale):
        return {"same": full((300,), scale), "drifted": full((300,), scale * (rank + 1))}

    dcp.save(tensors(1), storage_writer=Writer(f"{root}/drifted"))
    dcp.load(loaded := tensors(0), storage_reader=Reader(f"{root}/drifted"))
    torch.testing.assert_close(loaded, tensors(1), rtol=0, atol=0)


def save_several_shards_on_a_rank():
    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{r}/cpu" for r in (0, 1, 0, 1)])
    saved, loaded = sharded_tensor.rand(spec, 8, 2), sharded_tensor.zeros(spec, 8, 2)
    dcp.save({"t": saved}, storage_writer=Writer(f"{root}/shards"))
    dcp.load({"t": loaded}, storage_reader=Reader(f"{root}/shards"))
    values = [[shard.tensor.tolist() for shard in each.local_shards()] for each in (saved, loaded)]
    assert len(values[0]) == 2
    assert values[0] == values[1]


def low_bit_job(seed):
    torch.manual_seed(seed)
    model = fully_shard(torch.nn.Linear(256, 96, bias=False), mesh=mesh)
    return {"model": model, "optimizer": AdamW8bit(model.parameters())}


def low_bit_steps(job):
    with torch.compiler.set_stance("force_eager"):
        for step in range(2):
            job["model"](torch.arange(256.0).add(step).sin()).square().sum().backward()
            job["optimizer"].step()
            job["optimizer"].zero_grad()
    return job["model"].weight.full_tensor()


def save_low_bit_moments():
    low_bit_steps(job := low_bit_job(1))
    dcp.save(job, storage_writer=Writer(f"{root}/low-bit"))
    expected = {"weight": low_bit_steps(job)}
    dcp.save(expected, storage_writer=Writer(f"{root}/low-bit-end"))


def resume_low_bit_moments():
    dcp.load(
        expected := {"weight": torch.zeros(96, 256)}, storage_reader=Reader(f"{root}/low-bit-end")
    )
    dcp.load(job := low_bit_job(2), storage_reader=Reader(f"{root}/low-bit"))
    torch.testing.assert_close(
        low_bit_steps(job), expected["weight"], rtol=0, atol=0 if size == 2 else 1e-6
    )


def make_a_run_of_each_save():
    for step in (1, 2):
        dcp.async_save(state(step), storage_writer=Writer(f"{root}/step-{step}.ckpt")).result()
    for step in (1, 2):
        check(Reader(f"{root}/step-{step}.ckpt"), step)


def fail_on_one_rank():
    run = f"{root}/failing"
    dcp.save(state(1), storage_writer=Writer(run, step=1, durable=True, keep_last=1))
    bad = {**state(2), "bad": object() if rank == 1 else 0}
    with pytest.raises(dcp.CheckpointException, match="'bad'"):
        dcp.async_save(bad, storage_writer=Writer(run, step=2)).result()
    assert ckptd.steps(run) == [1]
    with pytest.raises(ckptd.UnsavableError if rank == 1 else ckptd.RanksError):
        close(run)


def fall_back_together():
    run = f"{root}/damaged"
    for step in (1, 2):
        dcp.save(state(step), storage_writer=Writer(run, step=step, durable=True))
    close(run)
    if rank == 0:
        damage(Path(run), 2)
    dist.barrier()
    with pytest.warns(ckptd.CheckpointWarning, match="damaged"):
        check(reader := Reader(run), 1)
    assert reader.step == 1


warnings.simplefilter("error", ckptd.CheckpointWarning)
if action == "save":
    save_in_every_way()
    save_alone()
    name_the_ranks_where_frames_do_not()
    keep_plain_values_for_each_rank()
    keep_tensors_that_differ_for_each_rank()
    save_several_shards_on_a_rank()
    save_low_bit_moments()
    resume_low_bit_moments()
    make_a_run_of_each_save()
    fail_on_one_rank()
    fall_back_together()
    close()
else:
    for step in (1, 2, 6):
        check(Reader(os.path.join(root, "sync", f"step-{step}")), step, own=(0, 1))
    resume_low_bit_moments()
dist.barrier()
dist.destroy_process_group()

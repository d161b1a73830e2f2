"""Four ranks save and restore DTensors."""

import torch
import torch.distributed as dist
from python_support import Box
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import ckptd

from distributed.outcomes import outcome, restore, save
from distributed.training_worker import gathered, whole

# The shape, and the placements on a line of four ranks or on a square.
LAYOUTS = {
    "six_rows": ((6, 3), [Shard(0)]),
    "one_row": ((1, 5), [Shard(0)]),
    "columns": ((3, 7), [Shard(1)]),
    "replicated": ((4, 2), [Replicate()]),
    "blocks": ((5, 7), [Shard(0), Shard(1)]),
    "rows_twice": ((7, 2), [Shard(0), Shard(0)]),
    "hybrid": ((5, 3), [Replicate(), Shard(0)]),
    "hybrid_one_row": ((1, 3), [Replicate(), Shard(0)]),
}


def values(name):
    shape = torch.Size(LAYOUTS[name][0])
    return torch.arange(shape.numel(), dtype=torch.float32).view(shape) + len(name)


def _distributed(meshes, placements_of, scale):
    state = {}
    for name in LAYOUTS:
        placements = placements_of(name)
        mesh = meshes[len(placements)]
        state[name] = distribute_tensor(values(name) * scale, mesh, placements, src_data_rank=None)
    return state | {"tied": state["one_row"].detach()}


def _restore_whole(run, state, group=None):
    result = outcome(restore, run, state, process_group=group)
    result.value = {name: whole(value) for name, value in state.items()}
    return result


def layouts(folder):
    run, rank = folder / "layouts", dist.get_rank()
    meshes = {1: init_device_mesh("cpu", (4,)), 2: init_device_mesh("cpu", (2, 2))}
    three = dist.new_group([0, 1, 2])

    def state(meshes, placements_of, scale=0):
        return _distributed(meshes, placements_of, scale) | {"own": torch.tensor(rank * scale)}

    save(run, state(meshes, lambda name: LAYOUTS[name][1], 1))
    results = {
        "same": _restore_whole(run, state(meshes, lambda name: LAYOUTS[name][1])),
        "crosswise": _restore_whole(run, state(meshes, lambda _: [Shard(1), Shard(0)])),
    }
    alone = state(meshes, lambda name: LAYOUTS[name][1])
    dist.barrier()
    if rank == 0:
        results["alone"] = outcome(restore, run, alone, distributed=False)
    dist.barrier()
    if rank < 3:
        line = {1: DeviceMesh.from_group(three, "cpu")}
        results["three"] = _restore_whole(run, state(line, lambda _: [Shard(0)]), three)
    return results


def _network(mesh, seed, tensor_parallel):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 5))
    if tensor_parallel:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["inner"], plan)
    fully_shard(model, mesh=mesh["outer"] if tensor_parallel else mesh)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), foreach=False)}


def _step(state):
    state["model"](torch.randn(3, 6)).square().sum().backward()
    state["optimizer"].step()


def square(folder):
    """HSDP and FSDP2 over tensor parallelism, each restored as the other."""
    mesh, results = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner")), {}
    for name, tensor_parallel in (("hsdp", False), ("tensor_parallel", True)):
        state, other = _network(mesh, 0, tensor_parallel), _network(mesh, 1, not tensor_parallel)
        _step(state)
        save(folder / name, state)
        restore(folder / name, other)
        results[name] = {"saved": gathered(state), "restored": gathered(other)}
        _step(other)
    return results


def unsavable(folder):
    from torch.distributed.fsdp import FullyShardedDataParallel

    mesh, local = init_device_mesh("cpu", (4,)), torch.ones(2, 2)
    values = {
        "partial": DTensor.from_local(local, mesh, [Partial()]),
        "misshapen": DTensor.from_local(local, mesh, [Shard(0)], shape=(12, 2), stride=(2, 1)),
        "fsdp1": FullyShardedDataParallel(torch.nn.Linear(4, 4), device_id=torch.device("cpu")),
    }
    with ckptd.Checkpointer(folder / "unsavable") as ckpt:
        results = {name: outcome(ckpt.save, 1, {name: value}) for name, value in values.items()}
    alone = {"alone": DTensor.from_local(local, mesh, [Shard(0)])}
    results["alone"] = outcome(save, folder / f"alone-{dist.get_rank()}", alone, distributed=False)
    return results


def sharded_tensor(folder):
    from torch.distributed._shard import sharded_tensor as module

    def rows(count, scale):
        starts = range(count * dist.get_rank(), count * (dist.get_rank() + 1))
        place = f"rank:{dist.get_rank()}/cpu"
        shards = [
            module.Shard(torch.full((1, 2), scale * i), module.ShardMetadata([i, 0], [1, 2], place))
            for i in starts
        ]
        return module.init_from_local_shards(shards, 4 * count, 2)

    results = []
    for count in (1, 2):
        run = folder / f"sharded_tensor_{count}"
        save(run, {"rows": rows(count, 1.0), "box": Box(rows(count, 1.0))})
        restore(run, state := {"rows": rows(count, 0.0), "box": Box(rows(count, 0.0))})
        tensors = (state["rows"], state["box"].state)
        results += [[shard.tensor.tolist() for shard in each.local_shards()] for each in tensors]
    return results


def unusual_meshes(folder):
    """Shards of several blocks, and a submesh whose two instances hold other values."""
    from torch.distributed.tensor.placement_types import _StridedShard

    line, square = (
        init_device_mesh("cpu", (4,)),
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
    )

    def state(scale):
        whole = torch.arange(48.0).view(16, 3) * scale
        strided = whole.view(2, 4, 2, 3)[:, dist.get_rank()].reshape(4, 3)
        own = whole + square["dp"].get_local_rank() * scale
        turned = (whole.view(4, 3, 2, 2) + 1).to(memory_format=torch.channels_last) * scale
        return {
            "strided": DTensor.from_local(strided, line, [_StridedShard(0, split_factor=2)]),
            "submesh": distribute_tensor(own, square["tp"], [Shard(1)], src_data_rank=None),
            "channels_last": DTensor.from_local(turned, line, [Shard(0)]),
        }

    save(folder / "unusual_meshes", saved := state(1))
    restore(folder / "unusual_meshes", live := state(0))
    return [{key: tensor.to_local() for key, tensor in each.items()} for each in (saved, live)]


def _low_bit_job(mesh, seed, cls, rows):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = torch.nn.Linear(256, rows, bias=False)
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    return {"model": model, "optimizer": cls(model.parameters())}


def _low_bit_steps(state):
    with torch.compiler.set_stance("force_eager"):
        for step in range(2):
            state["model"](torch.arange(256.0).add(step).sin()).square().sum().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
    return whole(state["model"].weight)


def low_bit(folder):
    """With 61 rows, the last rank's shard is too small to be quantized."""
    import torchao.optim

    mesh, pair, results = init_device_mesh("cpu", (4,)), dist.new_group([0, 1]), {}
    for name, rows in (("AdamW8bit", 64), ("AdamW4bit", 70), ("AdamWFp8", 64), ("AdamW8bit", 61)):
        cls, run = getattr(torchao.optim, name), folder / f"{name}_{rows}"
        _low_bit_steps(saved := _low_bit_job(mesh, 0, cls, rows))
        save(run, saved)
        restore(run, live := _low_bit_job(mesh, 1, cls, rows))
        restore(run, live)  # now into existing state
        result = results[name, rows] = {
            "unbroken": _low_bit_steps(saved),
            "same": _low_bit_steps(live),
        }
        if dist.get_rank() < 2:
            fewer = _low_bit_job(DeviceMesh.from_group(pair, "cpu"), 2, cls, rows)
            result["fewer"] = outcome(restore, run, fewer, process_group=pair)
            result["fewer"].value = result["fewer"].error or _low_bit_steps(fewer)
        dist.barrier()
    return results


def frozen_base(folder):
    """Saved on four ranks and restored on three, where one element of the base may differ."""
    from torch.distributed.fsdp import fully_shard

    def state(mesh, seed, nudge=0.0):
        torch.manual_seed(0)
        base = torch.nn.Linear(3, 7, dtype=torch.bfloat16).requires_grad_(False)
        base.weight[6, 1] += nudge
        torch.manual_seed(seed)
        model = torch.nn.Sequential(base, torch.nn.Linear(7, 5, dtype=torch.bfloat16))
        return {"model": ckptd.Trainable(fully_shard(model, mesh=mesh))}

    run, four, three = (
        folder / "frozen_base",
        init_device_mesh("cpu", (4,)),
        dist.new_group([0, 1, 2]),
    )
    save(run, state(four, 1))
    results = [outcome(restore, run, state(four, 2, nudge)) for nudge in (0, 1)]
    if dist.get_rank() < 3:
        mesh = DeviceMesh.from_group(three, "cpu")
        results += [outcome(restore, run, state(mesh, 2, n), process_group=three) for n in (0, 1)]
    return results


def late_shards(folder):
    """An object that has no tensors until the first step, as a moving average may."""
    mesh = init_device_mesh("cpu", (4,))

    def weights():
        return [distribute_tensor(torch.rand(4, 4), mesh, [Shard(axis)]) for axis in (0, 1)]

    average = [each * 2 for each in reversed(weights())]
    save(folder / "late_shards", {"average": Box(average), "weights": weights()})
    restore(folder / "late_shards", {"average": (box := Box()), "weights": weights()})
    return [[(str(t.placements), t.to_local()) for t in each] for each in (box.state, average)]


SCENARIOS = (
    layouts,
    square,
    unsavable,
    sharded_tensor,
    unusual_meshes,
    low_bit,
    frozen_base,
    late_shards,
)

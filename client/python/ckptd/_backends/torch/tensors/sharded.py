"""Which part of a DTensor or ShardedTensor this rank holds. Nothing here talks to another rank."""

import copy
import functools
import itertools
import math
import sys
from typing import Any, TypeAlias

import torch

from ckptd._state.arrays import RefusalError
from ckptd._state.shards import BOX, Part, Region

Runs: TypeAlias = list[tuple[int, int]]  # the start and length of each, along one axis

_SHARDS = ("Shard", "_StridedShard")


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_sharded_tensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return module is not None and isinstance(tensor, module.ShardedTensor)


def is_distributed(tensor: object) -> bool:
    return is_dtensor(tensor) or is_sharded_tensor(tensor)


def local_tensor(tensor: Any) -> Any:
    """A DTensor's own part. Any other tensor is its own."""
    if not is_dtensor(tensor):
        return tensor
    local = tensor._local_tensor
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local


def _cuts(mesh: Any, placements: tuple[Any, ...], ndim: int) -> dict[int, list[int]] | None:
    """For each sharded axis, the mesh's dimensions in the order in which they cut it.

    A strided shard cuts each of `split_factor` pieces. That leaves a box only if later dimensions
    of the mesh pick one of those pieces, as tensor parallelism does under FSDP2. Otherwise the
    result is None.
    """
    cuts: dict[int, list[int]] = {}
    for dim, placement in reversed(list(enumerate(placements))):
        if placement.is_replicate() or mesh.size(dim) == 1:
            continue
        if type(placement).__name__ not in _SHARDS:
            raise RefusalError(
                f"it is a DTensor with the placement {placement!r}, so this rank's values are no "
                "part of the tensor's; redistribute it to Shard or Replicate first"
            )
        order = cuts.setdefault(placement.dim % ndim, [])
        pieces = [math.prod(map(mesh.size, order[:count])) for count in range(len(order) + 1)]
        if (factor := getattr(placement, "split_factor", 1)) not in pieces:
            return None
        order.insert(pieces.index(factor), dim)
    return cuts


def _chunk(length: int, count: int, index: int) -> tuple[int, int]:
    """The start and length of a piece, as `torch.chunk` cuts."""
    size = -(-length // count)
    start = min(size * index, length)
    return start, min(size, length - start)


def _strided_runs(mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]) -> list[Runs]:
    """The placements themselves cut each axis's indices, as they would cut the tensor."""
    ndim, runs = len(shape), []
    for axis, length in enumerate(shape):
        held = torch.arange(length, device="cpu").view([1] * axis + [-1] + [1] * (ndim - axis - 1))
        for dim, (placement, at) in enumerate(zip(placements, mesh.get_coordinate(), strict=True)):
            if type(placement).__name__ in _SHARDS and placement.dim % ndim == axis:
                held = placement._split_tensor(held, mesh.size(dim), with_padding=False)[0][at]
        pairs = itertools.groupby(enumerate(held.flatten().tolist()), lambda p: p[1] - p[0])
        groups = [list(group) for _, group in pairs]
        runs.append([(group[0][1], len(group)) for group in groups] or [(0, 0)])
    return runs


@functools.lru_cache(maxsize=4096)
def _locate(
    mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]
) -> tuple[list[Runs] | None, tuple[int, ...]]:
    """What this rank holds along each axis, unless that is all, and the ranks with the same."""
    cuts, coordinate = _cuts(mesh, placements, len(shape)), mesh.get_coordinate()
    if coordinate is None:
        if cuts == {}:
            raise RefusalError("it is a DTensor whose mesh lacks this rank; leave it out here")
        return [[(0, 0)]] * len(shape), ()
    peers = (
        slice(None) if p.is_replicate() else at
        for p, at in zip(placements, coordinate, strict=True)
    )
    holders = tuple(mesh.mesh[tuple(peers)].flatten().tolist())
    if cuts is None:
        return _strided_runs(mesh, placements, shape), holders
    offset, extent = [0] * len(shape), list(shape)
    for axis, order in cuts.items():
        for dim in order:
            start, extent[axis] = _chunk(extent[axis], mesh.size(dim), coordinate[dim])
            offset[axis] += start
    return [[run] for run in zip(offset, extent, strict=True)] if cuts else None, holders


def row_counts(tensor: Any) -> set[int] | None:
    """How many rows the ranks of a DTensor hold. None unless each has one run of whole rows."""
    cuts = _cuts(tensor.device_mesh, tensor.placements, tensor.ndim)
    if cuts is None or cuts.keys() - {0}:
        return None
    counts = {tensor.shape[0]}
    for size in map(tensor.device_mesh.size, cuts.get(0, ())):
        counts = {_chunk(count, size, index)[1] for count in counts for index in range(size)}
    return counts


def _blocks(local: Any, shape: tuple[int, ...], runs: list[Runs], holders: Any) -> Part:
    """The local tensor holds the runs of each axis one after another."""
    starts = [[0, *itertools.accumulate(length for _, length in each)] for each in runs]
    blocks = []
    for numbers in itertools.product(*(range(len(each)) for each in runs)):
        index = tuple(slice(s[n], s[n + 1]) for s, n in zip(starts, numbers, strict=True))
        offset = [each[n][0] for each, n in zip(runs, numbers, strict=True)]
        blocks.append(Part.box(local.detach()[index], shape, offset, holders))
    return Part.joined(blocks)


def _part_of_dtensor(tensor: Any) -> Part:
    shape, local = tuple(tensor.shape), local_tensor(tensor)
    runs, holders = _locate(tensor.device_mesh, tensor.placements, shape)
    extent = shape if runs is None else tuple([sum([n for _, n in each]) for each in runs])
    if local.shape != extent and (local.numel() or math.prod(extent)):
        raise RefusalError(
            f"it is a DTensor whose local tensor has the shape {list(local.shape)}, where its "
            f"placements {tensor.placements!r} imply {list(extent)}"
        )
    if runs is not None and local.numel() and max(map(len, runs)) > 1:
        return _blocks(local, shape, runs, holders)
    region = runs and Region(shape, BOX, tuple([each[0][0] for each in runs]), extent)
    if local.numel():
        return Part(local, region or None, holders)
    identity = (local.untyped_storage()._cdata, local.storage_offset())
    return Part(local, region or None, holders, identity)


def _part_of_sharded_tensor(tensor: Any) -> Part:
    shards, shape = tensor.local_shards(), tuple(tensor.size())
    if shards:
        return Part.joined([Part.box(s.tensor, shape, s.metadata.shard_offsets) for s in shards])
    nothing = (0,) * len(shape)
    region = Region(shape, BOX, nothing, nothing)
    return Part(torch.empty(nothing, dtype=tensor.dtype), region, (), id(tensor))


def part_of(value: Any) -> Part | None:
    """Raises RefusalError for a distributed tensor whose local values are no part of the whole."""
    if type(value) is Part:
        return value
    if is_dtensor(value):
        return _part_of_dtensor(value)
    return _part_of_sharded_tensor(value) if is_sharded_tensor(value) else None


_describe_placements = functools.lru_cache(maxsize=256)(lambda each: ",".join(map(str, each)))


def describe_sharding(tensor: Any) -> str:
    """Such as "R,S(0)"."""
    return _describe_placements(tensor.placements) if is_dtensor(tensor) else "shards"


def placed_like(reference: Any, local: torch.Tensor) -> Any:
    """A DTensor of `local`. `from_local` would take a view of it, and move it to the mesh."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import TensorMeta

    spec = copy.copy(reference._spec)
    spec.tensor_meta = TensorMeta(reference.shape, reference.stride(), local.dtype)
    return DTensor(local, spec, requires_grad=False)


def empty_like(tensor: Any, dtype: torch.dtype) -> Any:
    """A distributed tensor with the same shards, which are plain whatever the original's are."""
    if is_dtensor(tensor):
        local = local_tensor(tensor)
        if type(local) is torch.Tensor:
            return placed_like(tensor, torch.empty_like(local, dtype=dtype))
        return placed_like(tensor, torch.empty(local.shape, dtype=dtype, device=local.device))
    metadata = copy.deepcopy(tensor.metadata())
    metadata.tensor_properties.dtype = dtype
    metadata.tensor_properties.requires_grad = metadata.tensor_properties.pin_memory = False
    shards = [
        type(s)(torch.empty_like(s.tensor, dtype=dtype), s.metadata) for s in tensor.local_shards()
    ]
    return type(tensor)._init_from_local_shards_and_global_metadata(
        shards, metadata, tensor._process_group, sharding_spec=tensor.sharding_spec()
    )


def empty_beside(parameter: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """A DTensor on the parameter's mesh: placed like it if it has its shape, else replicated."""
    from torch.distributed.tensor import DTensor, Replicate

    if shape == parameter.shape:
        return empty_like(parameter, dtype)
    mesh, local = parameter.device_mesh, torch.empty(shape, dtype=dtype, device=parameter.device)
    return DTensor.from_local(local, mesh, [Replicate()] * mesh.ndim, run_check=False)

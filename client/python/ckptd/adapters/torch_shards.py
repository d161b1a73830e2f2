"""Which part of a DTensor or ShardedTensor this rank holds. Nothing here talks to another rank."""

import functools
import math
import sys
from typing import Any

import torch

from ckptd.arrays import RefusalError
from ckptd.parts import BOX, Part, Region

_SHARDS = ("Shard", "_StridedShard")


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_sharded_tensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return module is not None and isinstance(tensor, module.ShardedTensor)


def _cuts(mesh: Any, placements: tuple[Any, ...], ndim: int) -> dict[int, list[int]]:
    """For each sharded axis, the mesh's dimensions in the order in which they cut it.

    A strided shard cuts each of `split_factor` pieces. That leaves a box only if later dimensions
    of the mesh pick one of those pieces, as tensor parallelism does under FSDP2.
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
            raise RefusalError(
                f"it is a DTensor with the placements {placements!r}, which give this rank "
                "several separate blocks; redistribute it to Shard or Replicate first"
            )
        order.insert(pieces.index(factor), dim)
    return cuts


@functools.lru_cache(maxsize=4096)
def _locate(
    mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]
) -> tuple[Region | None, tuple[int, ...]]:
    """This rank's box, as `torch.chunk` cuts, and the ranks that have the same."""
    cuts, coordinate = _cuts(mesh, placements, len(shape)), mesh.get_coordinate()
    offset, extent = [0] * len(shape), list(shape)
    if coordinate is None:
        if not cuts:
            raise RefusalError("it is a DTensor whose mesh lacks this rank; leave it out here")
        return Region(shape, BOX, tuple(offset), tuple(offset)), ()
    for axis, order in cuts.items():
        for dim in order:
            size = -(-extent[axis] // mesh.size(dim))
            start = min(size * coordinate[dim], extent[axis])
            offset[axis] += start
            extent[axis] = min(size, extent[axis] - start)
    peers = (
        slice(None) if p.is_replicate() else at
        for p, at in zip(placements, coordinate, strict=True)
    )
    holders = tuple(mesh.mesh[tuple(peers)].flatten().tolist())
    return Region(shape, BOX, tuple(offset), tuple(extent)) if cuts else None, holders


def _part_of_dtensor(tensor: Any) -> Part:
    region, holders = _locate(tensor.device_mesh, tensor.placements, tuple(tensor.shape))
    local = tensor._local_tensor
    if type(local).__name__ == "AsyncCollectiveTensor":
        local = local.wait()
    extent = tensor.shape if region is None else region.extent
    if local.shape != extent and (local.numel() or math.prod(extent)):
        raise RefusalError(
            f"it is a DTensor whose local tensor has the shape {list(local.shape)}, where its "
            f"placements {tensor.placements!r} imply {list(extent)}"
        )
    if local.numel():
        return Part(local, region, holders)
    return Part(local, region, holders, (local.untyped_storage()._cdata, local.storage_offset()))


def _part_of_sharded_tensor(tensor: Any) -> Part:
    shards, shape = tensor.local_shards(), tuple(tensor.size())
    if len(shards) > 1:
        raise RefusalError(
            f"it is a ShardedTensor with {len(shards)} shards on this rank, and a rank can save "
            "only one; use a DTensor"
        )
    if shards:
        return Part.box(shards[0].tensor, shape, shards[0].metadata.shard_offsets)
    nothing = (0,) * len(shape)
    region = Region(shape, BOX, nothing, nothing)
    return Part(torch.empty(nothing, dtype=tensor.dtype), region, (), id(tensor))


def part_of(value: Any) -> Part | None:
    """Raises RefusalError for a distributed tensor of which this rank holds no single box."""
    if type(value) is Part:
        return value
    if is_dtensor(value):
        return _part_of_dtensor(value)
    return _part_of_sharded_tensor(value) if is_sharded_tensor(value) else None


def empty_beside(parameter: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """A DTensor on the parameter's mesh: placed like it if it has its shape, else replicated."""
    from torch.distributed.tensor import DTensor, Replicate

    if shape == parameter.shape:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    mesh, local = parameter.device_mesh, torch.empty(shape, dtype=dtype, device=parameter.device)
    return DTensor.from_local(local, mesh, [Replicate()] * mesh.ndim, run_check=False)

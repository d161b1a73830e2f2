"""Stored tensors as DCP sees them, and the filling of live ones from those that are not dense."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.planner import ReadItem

from ckptd import _native
from ckptd._backends.torch.tensors import subclasses, torch_types
from ckptd._backends.torch.tensors.dense import PLAIN_TYPES, named_dtype, row_major_strides
from ckptd._restore.builder import Builder
from ckptd._state import tree, value_types
from ckptd._state.class_lookup import ClassLookup
from ckptd._state.tree import Array, Mapping, Node, Typed
from ckptd.adapters.dcp import _compat

_OWN_SHARD = "torch.own_shard"
# The kinds of tensors that are saved as parts, each with the part that tells its dtype.
_DTYPE_PARTS = {
    "torch.wrapper": "context",
    "torch.opaque": "dtype",
    "torch.subclass": "data",
    "torch.sparse": "values",
    "torch.quantized": "dtype",
    _OWN_SHARD: "local",
}


class Piece(NamedTuple):
    """A box of a tensor that is stored as one value."""

    offset: tuple[int, ...]
    extent: tuple[int, ...]
    node: Node
    reader: _native.Reader


def is_dense(node: Node) -> bool:
    return isinstance(node, Array) and node.tag == "tensor"


def is_tensor(node: Node) -> bool:
    return is_dense(node) or (isinstance(node, Typed) and node.tag in _DTYPE_PARTS)


def is_own_shard(node: Node) -> bool:
    return isinstance(node, Typed) and node.tag == _OWN_SHARD


def _part(node: Node, name: str) -> Any:
    assert isinstance(node, Typed)
    assert isinstance(node.state, Mapping)
    return node.state.get(name)


def _value(node: Node) -> Any:
    return Builder(ClassLookup(), False).inline_value(node)


def shape_of(node: Node) -> tuple[int, ...]:
    if isinstance(node, Array):
        return node.entry.shape
    shape = _part(node, "shape")
    return shape_of(_part(node, "data")) if shape is None else tuple(_value(shape))


def dtype_of(node: Node) -> torch.dtype:
    """A wrapper that does not name its dtype is taken to have that of its inner tensors."""
    if isinstance(node, Array):
        return named_dtype(str(node.attributes.get("dtype", node.entry.dtype)))
    assert isinstance(node, Typed)
    if is_tensor(part := _part(node, _DTYPE_PARTS[node.tag])):
        return dtype_of(part)
    for each in tree.walk(part):
        if isinstance(each, Typed) and each.tag == "torch.dtype":
            dtype: torch.dtype = _value(each)
            return dtype
    inner = [dtype_of(each) for each in _part(node, "tensors").items if is_tensor(each)]
    return max(inner, key=lambda dtype: dtype.is_floating_point, default=torch.float32)


def storage_metadata(node: Node) -> metadata.TensorStorageMetadata:
    """A tensor is one chunk, however it was sharded: any box of it can be read."""
    shape, attributes = shape_of(node), node.attributes if isinstance(node, Array) else {}
    properties = metadata.TensorProperties(dtype_of(node))
    properties.requires_grad = bool(attributes.get("requires_grad"))
    properties.strides = tuple(attributes.get("strides") or row_major_strides(shape))
    chunk = metadata.ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
    return metadata.TensorStorageMetadata(properties, torch.Size(shape), [chunk])


def _overlap(item: ReadItem, piece: Piece) -> tuple[list[int], list[int]]:
    """The offset and the extent of what both have."""
    axes = list(zip(item.storage_offsets, item.lengths, piece.offset, piece.extent, strict=True))
    offset = [max(a, b) for a, _, b, _ in axes]
    ends = [min(a + m, b + n) for a, m, b, n in axes]
    return offset, [max(end - start, 0) for start, end in zip(offset, ends, strict=True)]


def pieces_for(item: ReadItem, saved: Iterable[tuple[Node, _native.Reader]]) -> list[Piece] | None:
    """From as few of the ranks' nodes as hold the item's box. None if all of them do not."""
    found: dict[tuple[int, ...], Piece] = {}
    missing = math.prod(item.lengths)
    for node, reader in saved:
        shape, boxes = shape_of(node), []
        if is_own_shard(node):
            boxes, node = _value(_part(node, "boxes")), _part(node, "local")
        offset, extent = boxes[0] if boxes else ((0,) * len(shape), shape)
        piece = Piece(offset, extent, node, reader)
        count = math.prod(_overlap(item, piece)[1])
        if count and len(boxes) <= 1 and offset not in found:
            found[offset] = piece
            missing -= count
        if not missing:
            return list(found.values())
    return None


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and value_types.for_value(tensor) is None


def copy_piece(target: torch.Tensor, item: ReadItem, piece: Piece, saved: torch.Tensor) -> None:
    """`target` is for the item's box, and `saved` has the piece's values."""
    offset, extent = _overlap(item, piece)
    if is_plain(target) and not is_plain(saved):  # a subclass may not be divisible just there
        dense = torch.empty(saved.shape, dtype=target.dtype, device=saved.device)
        saved = dense.copy_(saved.to_dense() if saved.layout is not torch.strided else saved)

    def narrowed(tensor: torch.Tensor, origin: Iterable[int]) -> torch.Tensor:
        starts = [start - first for start, first in zip(offset, origin, strict=True)]
        return _compat.narrow_tensor_by_index(tensor, starts, extent)

    _fill(narrowed(target, item.storage_offsets), narrowed(saved, piece.offset))


def _are_alike(live: Any, saved: Any) -> bool:
    are_tensors = torch.is_tensor(live) and torch.is_tensor(saved)
    return are_tensors and (live.shape, live.dtype) == (saved.shape, saved.dtype)


def _fill_each(live: list[Any], saved: list[Any]) -> bool:
    """False, with nothing written, unless the tensors pair up."""
    if len(live) != len(saved) or not all(map(_are_alike, live, saved)):
        return False
    for each, other in zip(live, saved, strict=True):
        _fill(each, other)
    return True


def _fill_wrapper(live: Any, saved: Any) -> None:
    inner = (list(subclasses.inner_tensors(each).values()) for each in (live, saved))
    if live.__tensor_flatten__() != saved.__tensor_flatten__() or not _fill_each(*inner):
        live.copy_(saved)


def _fill_subclass(live: Any, saved: Any) -> None:
    subclasses.plain_data(live).copy_(subclasses.plain_data(saved))
    for name, value in vars(saved).items():
        if not _fill_each([vars(live).get(name)], [value]):
            vars(live)[name] = value


def _fill_sparse(live: torch.Tensor, saved: torch.Tensor) -> None:
    """Into its own memory if that fits, which the module that gave a state dict shares."""
    kind = value_types.for_value(live)
    assert kind is not None
    own, other = kind.encode(live), kind.encode(saved)
    memory = ([*parts["indices"], parts["values"]] for parts in (own, other))
    if own.get("coalesced") != other.get("coalesced") or not _fill_each(*memory):
        torch_types.copy_sparse(live, saved)


def _fill(live: torch.Tensor, saved: torch.Tensor) -> None:
    """Tensors of one kind are copied bit for bit. Any others convert as their `copy_` does."""
    kind = value_types.for_value(live) if type(live) is type(saved) else None
    if live.layout is saved.layout is not torch.strided:
        _fill_sparse(live, saved)
    elif kind is subclasses.WRAPPER:
        _fill_wrapper(live, saved)
    elif kind is subclasses.SUBCLASS:
        _fill_subclass(live, saved)
    else:
        live.copy_(saved)

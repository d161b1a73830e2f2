"""Tensor subclasses, on their own or as the local tensors of a DTensor.

A *wrapper* has no memory: it holds inner tensors, as quantized weights and moments do. Under a
DTensor, its inner tensors are saved as shards where it is known how they divide, so that the
checkpoint is the same as without sharding. Otherwise each rank saves its local tensor as its own.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from ckptd._backends.torch.tensors import sharded
from ckptd._backends.torch.tensors.dense import PLAIN_TYPES, row_major_strides, stored_dtype
from ckptd._backends.torch.tensors.sharded import is_dtensor, local_tensor, part_of
from ckptd._state import names
from ckptd._state.arrays import Placement, RefusalError
from ckptd._state.shards import Part, Region
from ckptd._state.tree import Array, Mapping, Typed
from ckptd._state.value_types import user
from ckptd._state.value_types.base import Kind

# torchao's optimizers quantize a shard in blocks of consecutive elements, if it has this many.
# Their inner tensors follow the elements in order, except for the table of values.
_BLOCKWISE = "torchao.optim."
_FEWEST_QUANTIZED_ELEMENTS = 4096
_TABLE = "qmap"


class OwnShard:
    """A DTensor whose local tensor is to be saved as this rank's own."""

    _ckptd_library = "torch"

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


def role_of(tensor: torch.Tensor) -> dict[str, bool]:
    parameter = isinstance(tensor, torch.nn.Parameter)
    return {"parameter": parameter, "requires_grad": tensor.requires_grad}


def in_role(tensor: Any, parts: dict[str, Any]) -> Any:
    if parts["parameter"] and not isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, parts["requires_grad"])
    if tensor.requires_grad != parts["requires_grad"]:
        tensor.requires_grad_(parts["requires_grad"])
    return tensor


def inner_tensors(wrapper: Any) -> dict[str, Any]:
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def quantized_shards(tensor: Any, block_size: int) -> set[bool]:
    """Whether torchao quantizes the moments of this DTensor, for each size that its shards have."""
    row_size = math.prod(tensor.shape[1:])
    sizes = [rows * row_size for rows in sharded.row_counts(tensor) or ()]
    return {size >= _FEWEST_QUANTIZED_ELEMENTS and not size % block_size for size in sizes}


def _is_blockwise(cls: type) -> bool:
    return cls.__module__.startswith(_BLOCKWISE)


def _divides(tensor: Any) -> bool:
    """Whether a DTensor's inner tensors can be saved as shards. All its ranks find the same."""
    local, part = local_tensor(tensor), part_of(tensor)
    if not hasattr(local, "__tensor_flatten__") or part is None or part.more:
        return False
    inner = inner_tensors(local).values()
    if any(type(each) not in PLAIN_TYPES for each in inner):
        return False
    if part.region is not None and _is_blockwise(type(local)):
        return quantized_shards(tensor, local.block_size) == {True}
    return part.region is None or (len(inner) == 1 and next(iter(inner)).shape == local.shape)


def _with_shape(context: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    """A wrapper may keep its shape in its context."""
    if type(context) not in (list, tuple):
        return context
    return type(context)(
        torch.Size(new) if type(item) is torch.Size and item == old else item for item in context
    )


def _first_element(region: Region) -> int:
    return region.offset[0] * math.prod(region.shape[1:])


def _saved_shard(name: str, inner: Any, outer: Part) -> Any:
    region = outer.region
    if region is None:
        return Part.whole(inner, outer.holders)
    if inner.shape == region.extent and name != _TABLE:
        return Part(inner, region, outer.holders)
    if name == _TABLE:
        return inner
    elements_each = math.prod(region.extent) // inner.numel()
    length, start = math.prod(region.shape), _first_element(region)
    return Part.range(inner, (length // elements_each,), start // elements_each, outer.holders)


def _encode_wrapper(tensor: Any) -> dict[str, Any]:
    local = local_tensor(tensor)
    inner, context = inner_tensors(local), local.__tensor_flatten__()[1]
    if (outer := part_of(tensor)) is not None:
        inner = {name: _saved_shard(name, each, outer) for name, each in inner.items()}
        context = _with_shape(context, local.shape, tensor.shape)
    return {
        "tensors": inner,
        "context": context,
        "shape": tuple(tensor.shape),
        "stride": tensor.stride(),
        **role_of(tensor),
    }


def _decode_wrapper(parts: dict[str, Any], cls: Any) -> Any:
    shape, stride = torch.Size(parts["shape"]), parts["stride"]
    tensor = cls.__tensor_unflatten__(parts["tensors"], parts["context"], shape, stride)
    return in_role(tensor, parts)


def _refill_wrapper(live: Any, parts: dict[str, Any]) -> Any:
    for name, inner in {} if is_dtensor(live) else parts["tensors"].items():
        if getattr(live, name) is not inner:
            setattr(live, name, inner)
    return live


def _new_inner(name: str, node: Any, cls: type, outer: Part) -> Part:
    """This rank's part of an inner tensor, to be read into."""
    if not isinstance(node, Array):
        raise RefusalError(f"it was saved as a {names.of_class(cls)}, which cannot be sharded")
    region, shape = outer.region, node.entry.shape
    options = {
        "dtype": stored_dtype(node.entry.dtype, node.attributes),
        "device": outer.array.device,
    }
    if region is None or (name == _TABLE and _is_blockwise(cls)):
        return Part.whole(torch.empty(shape, **options), ())
    if shape == region.shape:
        return Part(torch.empty(region.extent, **options), region)
    if _is_blockwise(cls) and region.extent[1:] == region.shape[1:]:
        elements_each = math.prod(region.shape) // shape[0]
        start, count = _first_element(region), math.prod(region.extent)
        if count and not start % elements_each and not count % elements_each:
            empty = torch.empty(count // elements_each, **options)
            return Part.range(empty, shape, start // elements_each)
    raise RefusalError(
        f"it was saved as a {names.of_class(cls)}, whose {name} cannot be divided as the live "
        "shards are; resume on as many ranks as saved it"
    )


def _reference(builder: Any, counterpart: Any, shape: Any) -> Any:
    """The live DTensor whose sharding a new one takes, if any."""
    for candidate in (counterpart, builder.placement.beside):
        if is_dtensor(candidate) and tuple(candidate.shape) == shape:
            return candidate
    return None


def _build_wrapper_shard(
    builder: Any, node: Typed, cls: Any, counterpart: Any, path: str
) -> Callable[[], Any] | None:
    assert isinstance(node.state, Mapping)
    shape, inner = builder.inline_value(node.state.get("shape")), node.state.get("tensors")
    if (reference := _reference(builder, counterpart, shape)) is None or cls is None:
        return None
    outer = part_of(reference)
    assert outer is not None
    assert isinstance(inner, Mapping)
    if outer.more:
        raise RefusalError(f"it was saved as a {node.label}, which cannot be cut into these blocks")
    parts = {n: _new_inner(n, i, cls, outer) for n, i in zip(inner.keys, inner.items, strict=True)}
    make_parts = builder.build_placed(node.state, {"tensors": parts}, path, Placement())
    local_shape = tuple(outer.array.shape)

    def make() -> Any:
        saved = make_parts()
        context = _with_shape(saved["context"], shape, local_shape)
        tensors = {name: part.array for name, part in parts.items()}
        local = cls.__tensor_unflatten__(
            tensors, context, torch.Size(local_shape), row_major_strides(local_shape)
        )
        return in_role(sharded.placed_like(reference, local), saved)

    return make


def _encode_own_shard(value: Any) -> dict[str, Any]:
    tensor = value.tensor if isinstance(value, OwnShard) else value
    part = part_of(tensor)
    assert part is not None
    boxes = [(p.region.offset, p.region.extent) for p in (part, *part.more) if p.region]
    return {"local": local_tensor(tensor), "shape": tuple(tensor.shape), "boxes": boxes}


def _build_own_shard(
    builder: Any, node: Typed, cls: Any, counterpart: Any, path: str
) -> Callable[[], Any] | None:
    assert isinstance(node.state, Mapping)
    shape, boxes = (builder.inline_value(node.state.get(key)) for key in ("shape", "boxes"))
    if (reference := _reference(builder, counterpart, shape)) is None:
        return None
    if _encode_own_shard(reference)["boxes"] != boxes:
        raise RefusalError(
            "each rank saved its own shard of it in a form that cannot be joined or divided; "
            "resume with the sharding that saved it"
        )
    live = local_tensor(reference)
    hint = live if reference is counterpart else None
    make = builder.build_placed(
        node.state.get("local"), hint, names.join(path, "local"), Placement(False, live)
    )
    return lambda: sharded.placed_like(reference, make())


def _own_setstate(cls: Any) -> Any:
    return None if cls.__setstate__ is torch.Tensor.__setstate__ else cls.__setstate__


def _tensors_in(attributes: Any) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, torch.utils._pytree.tree_leaves(attributes)))


def _encode_opaque(tensor: Any) -> dict[str, Any]:
    return {
        "attributes": user.attributes_of(tensor),
        "dtype": tensor.dtype,
        "shape": tuple(tensor.shape),
        "stride": tensor.stride(),
        **role_of(tensor),
    }


def _decode_opaque(parts: dict[str, Any], cls: Any) -> Any:
    device = next((each.device for each in _tensors_in(parts["attributes"])), torch.device("cpu"))
    tensor = torch.Tensor._make_wrapper_subclass(
        cls, parts["shape"], parts["stride"], dtype=parts["dtype"], device=device
    )
    return in_role(_refill_opaque(tensor, parts), parts)


def _refill_opaque(live: Any, parts: dict[str, Any]) -> Any:
    return user.set_attributes(live, parts["attributes"], _own_setstate(type(live)))


def plain_data(tensor: Any) -> torch.Tensor:
    """The memory of a subclass that has its own."""
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        return torch.Tensor._make_subclass(torch.Tensor, tensor, tensor.requires_grad)


def _refill_subclass(live: Any, parts: dict[str, Any]) -> Any:
    vars(live).update(parts["attributes"])
    return live


def _decode_subclass(parts: dict[str, Any], cls: Any) -> Any:
    data = parts["data"]
    return _refill_subclass(torch.Tensor._make_subclass(cls, data, data.requires_grad), parts)


def _is_tensor_class(cls: type) -> bool:
    return issubclass(cls, torch.Tensor)


WRAPPER = Kind(
    "torch.wrapper",
    _encode_wrapper,
    _decode_wrapper,
    _refill_wrapper,
    "strict",
    named=True,
    fixed_parts=("context", "shape"),
    class_of=lambda tensor: type(local_tensor(tensor)),
    accepts_class=lambda cls: hasattr(cls, "__tensor_unflatten__"),
    build_shard=_build_wrapper_shard,
)
OPAQUE = Kind(
    "torch.opaque",
    _encode_opaque,
    _decode_opaque,
    _refill_opaque,
    "strict",
    named=True,
    fixed_parts=("dtype", "shape"),
    accepts_class=_is_tensor_class,
)
SUBCLASS = Kind(
    "torch.subclass",
    lambda tensor: {"data": plain_data(tensor), "attributes": {**vars(tensor)}},
    _decode_subclass,
    _refill_subclass,
    "strict",
    named=True,
    accepts_class=_is_tensor_class,
)
_OWN_SHARD = Kind(
    "torch.own_shard",
    _encode_own_shard,
    None,
    lambda live, _: live,
    "strict",
    named=True,
    class_of=lambda value: type(value.tensor if isinstance(value, OwnShard) else value),
    fixed_parts=("shape", "boxes"),
    build_shard=_build_own_shard,
)
KINDS = (WRAPPER, OPAQUE, SUBCLASS, _OWN_SHARD)


def _has_memory(tensor: Any) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        return bool(tensor.data_ptr()) or not tensor.numel()


def for_value(tensor: Any) -> Kind | None:
    """None for one whose data is elsewhere, or that is saved as an array."""
    if isinstance(tensor, OwnShard):
        return _OWN_SHARD
    if is_dtensor(tensor):
        if type(local_tensor(tensor)) in PLAIN_TYPES or for_value(local_tensor(tensor)) is None:
            return None
        try:
            return WRAPPER if _divides(tensor) else _OWN_SHARD
        except RefusalError:  # the placement's fault, which saving it as an array reports
            return None
    if sharded.is_sharded_tensor(tensor) or hasattr(tensor, "ds_id") or tensor.is_nested:
        return None
    if type(tensor).__module__.startswith("torch._subclasses."):  # fake and functional tensors
        return None
    if hasattr(tensor, "__tensor_flatten__"):
        return WRAPPER
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if not dispatches or _has_memory(tensor):
        return SUBCLASS
    return OPAQUE if _tensors_in(vars(tensor)) else None

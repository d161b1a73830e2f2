"""torch's values other than dense tensors."""

from typing import Any

import torch
from torch.torch_version import TorchVersion

from ckptd._backends.torch.tensors import cuda, subclasses
from ckptd._backends.torch.tensors.dense import PLAIN_TYPES, named_dtype
from ckptd._backends.torch.tensors.subclasses import in_role, role_of
from ckptd._state.placeholders import Record
from ckptd._state.value_types.base import Kind, simple

_CONSTANT_TYPES = (torch.layout, torch.memory_format, torch.qscheme)
_CONSTANTS = {str(v): v for v in vars(torch).values() if isinstance(v, _CONSTANT_TYPES)}
_PACKED_CLASSES = tuple(f"__torch__.torch.classes.{n}." for n in ("quantized", "rnn", "sparse"))
_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csc, torch.sparse_bsc, *_BY_ROW)


def _short(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def _encode_sparse(value: torch.Tensor) -> dict[str, Any]:
    tensor = value.detach()
    parts = {"layout": tensor.layout, "shape": tuple(tensor.shape), **role_of(value)}
    if tensor.layout is torch.sparse_coo:
        indices, coalesced = [tensor._indices()], tensor.is_coalesced()
        return parts | {"indices": indices, "values": tensor._values(), "coalesced": coalesced}
    if tensor.layout in _BY_ROW:
        indices = [tensor.crow_indices(), tensor.col_indices()]
    else:
        indices = [tensor.ccol_indices(), tensor.row_indices()]
    return parts | {"indices": indices, "values": tensor.values()}


def _decode_sparse(parts: dict[str, Any], _: Any = None) -> Any:
    """Indices are checked, since torch would follow a bad one out of bounds."""
    arguments = (*parts["indices"], parts["values"], parts["shape"])
    options = {"check_invariants": True, "device": parts["values"].device}
    if parts["layout"] is torch.sparse_coo:
        tensor = torch.sparse_coo_tensor(*arguments, is_coalesced=parts["coalesced"], **options)
    else:
        tensor = torch.sparse_compressed_tensor(*arguments, layout=parts["layout"], **options)
    return in_role(tensor, parts)


def copy_sparse(live: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        if live.layout is not torch.sparse_coo:
            live.resize_as_sparse_(saved.to(live.device))
        live.copy_(saved)
    return live


def _encode_quantized(tensor: torch.Tensor) -> dict[str, Any]:
    values = tensor.contiguous().int_repr()
    parts = {"dtype": tensor.dtype, "shape": tuple(tensor.shape), "values": values}
    if tensor.qscheme() == torch.per_tensor_affine:
        return parts | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return parts | {
        "scales": tensor.q_per_channel_scales(),
        "zero_points": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def _decode_quantized(parts: dict[str, Any], _: Any = None) -> torch.Tensor:
    options = {key: item for key, item in parts.items() if key not in ("shape", "values")}
    shape, values = parts["shape"], parts["values"]
    if "axis" not in parts:
        tensor = torch._empty_affine_quantized(shape, device=values.device, **options)
    elif len(parts["scales"]) == len(parts["zero_points"]) == shape[parts["axis"]]:
        tensor = torch._empty_per_channel_affine_quantized(shape, device=values.device, **options)
    else:
        raise ValueError("there is not one scale for each channel")
    memory = values.new_empty(0).set_(tensor.untyped_storage())
    memory[: values.numel()].copy_(values.flatten())
    return tensor


def _refill_quantized(live: torch.Tensor, parts: dict[str, Any]) -> torch.Tensor:
    saved = _decode_quantized(parts)
    if live.dtype in (torch.quint4x2, torch.quint2x4) or not live.is_cpu:  # torch cannot copy these
        return saved.to(live.device)
    return live.copy_(saved)


def _encode_uninitialized(tensor: Any) -> dict[str, Any]:
    return {"dtype": tensor.dtype, **role_of(tensor)}


def _decode_uninitialized(parts: dict[str, Any], _: Any = None) -> Any:
    lazy = torch.nn.parameter
    cls: Any = lazy.UninitializedParameter if parts["parameter"] else lazy.UninitializedBuffer
    return cls(parts["requires_grad"], "cpu", parts["dtype"])


def _is_packed(name: str) -> bool:
    """Whether this is one of torch's own classes of packed weights."""
    return name.startswith(_PACKED_CLASSES)


def _decode_packed(parts: Any, _: Any = None) -> Any:
    if not _is_packed(parts[1]):
        raise ValueError(f"{parts[1]} is no class of packed weights")
    packed: Any = torch.ScriptObject.__new__(torch.ScriptObject)
    packed.__setstate__(parts)
    return packed


def _put_generator(live: torch.Generator, parts: dict[str, Any]) -> torch.Generator:
    return live.set_state(torch.frombuffer(bytearray(parts["state"]), dtype=torch.uint8))


def _decode_generator(parts: dict[str, Any], _: Any) -> Any:
    """A load does not start CUDA. Where it runs, a generator is for the current device."""
    device = parts["device"].type
    if device == "cpu" or (device == "cuda" and cuda.devices_in_use()):
        return _put_generator(torch.Generator(device), parts)
    return Record(parts, device, _GENERATOR.tag)


_SPARSE = Kind(
    "torch.sparse",
    _encode_sparse,
    _decode_sparse,
    lambda live, parts: copy_sparse(live, _decode_sparse(parts)),
    label=lambda v: f"{_short(v.layout)} {_short(v.dtype)} {list(v.shape)}",
)
_QUANTIZED = Kind(
    "torch.quantized",
    _encode_quantized,
    _decode_quantized,
    _refill_quantized,
    label=lambda v: f"{_short(v.qscheme())} {_short(v.dtype)} {list(v.shape)}",
)
_PACKED = Kind("torch.packed", lambda v: v.__getstate__(), _decode_packed)
UNINITIALIZED = Kind("torch.uninitialized", _encode_uninitialized, _decode_uninitialized)
_GENERATOR = Kind(
    "torch.generator",
    lambda v: {"device": v.device, "state": bytes(v.get_state().tolist())},
    _decode_generator,
    _put_generator,
    label=lambda v: str(v.device.type),
    generator=True,
)
_BY_TYPE: dict[type, Kind] = {
    torch.dtype: simple("torch.dtype", _short, named_dtype),
    torch.device: simple("torch.device", str, torch.device),
    torch.Size: simple("torch.size", tuple, torch.Size),
    TorchVersion: simple("torch.version", str, TorchVersion),
    torch.Generator: _GENERATOR,
    **dict.fromkeys(_CONSTANT_TYPES, simple("torch.constant", str, _CONSTANTS.__getitem__)),
}
_OTHERS = (_SPARSE, _QUANTIZED, _PACKED, UNINITIALIZED, *subclasses.KINDS)
BY_TAG = {kind.tag: kind for kind in (*_OTHERS, *_BY_TYPE.values())}


def for_value(value: Any) -> Kind | None:
    if type(value) is torch.ScriptObject:
        return _PACKED if _is_packed(value._type().qualified_name()) else None
    if isinstance(value, subclasses.OwnShard):
        return subclasses.for_value(value)
    if not isinstance(value, torch.Tensor):
        return _BY_TYPE.get(type(value))
    if torch.nn.parameter.is_lazy(value):
        return UNINITIALIZED
    if type(value) not in PLAIN_TYPES:
        return subclasses.for_value(value)
    if value.is_quantized:
        return _QUANTIZED
    return _SPARSE if value.layout in _SPARSE_LAYOUTS else None

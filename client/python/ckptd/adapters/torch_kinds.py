"""torch's values other than dense tensors."""

from typing import Any

import torch
from torch.torch_version import TorchVersion

from ckptd.adapters.torch_shards import is_dtensor, is_sharded_tensor
from ckptd.adapters.torch_tensors import PLAIN_TYPES, named_dtype
from ckptd.kinds.kind import Kind, simple
from ckptd.standins import Record

_CONSTANT_TYPES = (torch.layout, torch.memory_format, torch.qscheme)
_CONSTANTS = {str(v): v for v in vars(torch).values() if isinstance(v, _CONSTANT_TYPES)}
_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csc, torch.sparse_bsc, *_BY_ROW)


def _short(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def _role(tensor: torch.Tensor) -> dict[str, bool]:
    parameter = isinstance(tensor, torch.nn.Parameter)
    return {"parameter": parameter, "requires_grad": tensor.requires_grad}


def _in_role(tensor: Any, parts: dict[str, Any]) -> Any:
    if parts["parameter"] and not isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, parts["requires_grad"])
    if tensor.requires_grad != parts["requires_grad"]:
        tensor.requires_grad_(parts["requires_grad"])
    return tensor


def _encode_sparse(value: torch.Tensor) -> dict[str, Any]:
    tensor = value.detach()
    parts = {"layout": tensor.layout, "shape": tuple(tensor.shape), **_role(value)}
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
    return _in_role(tensor, parts)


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


def _encode_wrapper(tensor: Any) -> dict[str, Any]:
    inner, context = tensor.__tensor_flatten__()
    return {
        "tensors": {name: getattr(tensor, name) for name in inner},
        "context": context,
        "shape": tuple(tensor.shape),
        "stride": tensor.stride(),
        **_role(tensor),
    }


def _decode_wrapper(parts: dict[str, Any], cls: Any) -> Any:
    shape, stride = torch.Size(parts["shape"]), parts["stride"]
    tensor = cls.__tensor_unflatten__(parts["tensors"], parts["context"], shape, stride)
    return _in_role(tensor, parts)


def _refill_wrapper(live: Any, parts: dict[str, Any]) -> Any:
    for name, inner in parts["tensors"].items():
        if getattr(live, name) is not inner:
            setattr(live, name, inner)
    return live


def _encode_subclass(tensor: torch.Tensor) -> dict[str, Any]:
    with torch._C.DisableTorchFunctionSubclass():
        return {"data": tensor.detach().as_subclass(torch.Tensor), "attributes": {**vars(tensor)}}


def _refill_subclass(live: Any, parts: dict[str, Any]) -> Any:
    vars(live).update(parts["attributes"])
    return live


def _put_generator(live: torch.Generator, parts: dict[str, Any]) -> torch.Generator:
    return live.set_state(torch.frombuffer(bytearray(parts["state"]), dtype=torch.uint8))


def _decode_generator(parts: dict[str, Any], _: Any) -> Any:
    """Making a generator for another device would touch that device."""
    if parts["device"].type != "cpu":
        return Record(parts, parts["device"].type, _GENERATOR.tag)
    return _put_generator(torch.Generator(), parts)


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
_WRAPPER = Kind(
    "torch.wrapper",
    _encode_wrapper,
    _decode_wrapper,
    _refill_wrapper,
    "strict",
    named=True,
    settled=("context", "shape"),
)
_SUBCLASS = Kind(
    "torch.subclass",
    _encode_subclass,
    lambda parts, cls: _refill_subclass(parts["data"].as_subclass(cls), parts),
    _refill_subclass,
    "strict",
    named=True,
)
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
BY_TAG = {k.tag: k for k in (_SPARSE, _QUANTIZED, _WRAPPER, _SUBCLASS, *_BY_TYPE.values())}


def _for_subclass(tensor: Any) -> Kind | None:
    if is_dtensor(tensor) or is_sharded_tensor(tensor):
        return None
    if torch.nn.parameter.is_lazy(tensor) or hasattr(tensor, "ds_id"):
        return None
    if hasattr(tensor, "__tensor_flatten__"):
        return None if tensor.is_nested else _WRAPPER
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return None if dispatches else _SUBCLASS


def for_value(value: Any) -> Kind | None:
    if not isinstance(value, torch.Tensor):
        return _BY_TYPE.get(type(value))
    if type(value) not in PLAIN_TYPES:
        return _for_subclass(value)
    if value.is_quantized:
        return _QUANTIZED
    return _SPARSE if value.layout in _SPARSE_LAYOUTS else None

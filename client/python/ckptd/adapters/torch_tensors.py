"""torch tensors as named bytes."""

from typing import Any

import torch

from ckptd import _native, names
from ckptd.arrays import HOST, Backend, Layout, RefusalError
from ckptd.errors import InvalidError, UnsupportedError

_DTYPES = {name: getattr(torch, name) for name in _native.DTYPES if hasattr(torch, name)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _check_kind(tensor: torch.Tensor) -> None:
    if type(tensor) not in _PLAIN_TYPES:
        raise RefusalError(
            f"it is a {names.of_type(tensor)}, a tensor subclass whose data may be elsewhere; "
            "pass a plain tensor"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise RefusalError("it is a sparse or nested tensor; pass its parts as dense tensors")
    if tensor.dtype not in _DTYPE_NAMES:
        raise RefusalError(f"its dtype {tensor.dtype} is not supported; convert it to another")


def _device(tensor: torch.Tensor) -> int:
    if tensor.is_cuda:
        return tensor.get_device()
    if tensor.is_meta:
        raise RefusalError("it is a meta tensor, which has no data; materialise it first")
    raise RefusalError(f"it is on {tensor.device}; move it to the CPU or a CUDA device")


def _address(tensor: torch.Tensor, span_bytes: int) -> int:
    """Sharding frameworks free a tensor's storage and leave its shape, so the two are compared."""
    try:
        address = tensor.data_ptr()
        needed_bytes = int(tensor.storage_offset()) * tensor.element_size() + span_bytes
        if address and needed_bytes <= tensor.untyped_storage().nbytes():
            return address
    except RuntimeError as error:
        raise RefusalError(f"its memory cannot be reached ({error})") from error
    raise RefusalError("its storage has been freed; gather or materialise it first")


def _span_bytes(tensor: torch.Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((extent - 1) * stride for extent, stride in steps)) * tensor.element_size()


class TorchBackend(Backend):
    tag = "tensor"

    def layout(self, array: torch.Tensor) -> Layout:
        _check_kind(array)
        device = HOST if array.is_cpu else _device(array)
        dtype, size_bytes = _DTYPE_NAMES[array.dtype], array.nbytes
        if size_bytes == 0:
            return Layout(dtype, array.shape, 0, 0, HOST, None)
        if array.is_contiguous() and not array.is_conj() and not array.is_neg():
            return Layout(dtype, array.shape, _address(array, size_bytes), size_bytes, device, None)
        address = _address(array, _span_bytes(array))
        view = (array.stride(), array.is_conj(), array.is_neg())
        return Layout(dtype, array.shape, address, size_bytes, device, view)

    def dense(self, array: torch.Tensor) -> torch.Tensor:
        return array.detach().resolve_conj().resolve_neg().contiguous()

    def stream(self, device: int) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    def attributes(self, array: torch.Tensor) -> dict[str, Any] | None:
        if type(array) is torch.nn.Parameter:
            return {"parameter": True, "requires_grad": array.requires_grad}
        return {"requires_grad": True} if array.requires_grad else None

    def allocate(self, dtype: str, shape: tuple[int, ...], device: Any) -> torch.Tensor:
        if dtype not in _DTYPES:
            raise UnsupportedError(f"torch {torch.__version__} has no dtype {dtype}")
        try:
            where = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise InvalidError(f"device {device!r} cannot be used: {error}") from error
        if where.type not in ("cpu", "cuda"):
            raise InvalidError(f"device must be the CPU or a CUDA device, not {device!r}")
        if where.type == "cuda" and not torch.cuda.is_available():
            raise InvalidError(f"device {device!r} cannot be used: torch finds no CUDA device")
        return torch.empty(shape, dtype=_DTYPES[dtype], device=where)

    def decorate(self, array: torch.Tensor, attributes: dict[str, Any]) -> torch.Tensor:
        requires_grad = bool(attributes.get("requires_grad"))
        if attributes.get("parameter"):
            return torch.nn.Parameter(array, requires_grad)
        return array.detach().requires_grad_(requires_grad)

    def writable(self, array: torch.Tensor) -> bool:
        steps = zip(array.shape, array.stride(), strict=True)
        return array.numel() == 0 or all(stride or extent == 1 for extent, stride in steps)

    def assign(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with torch.inference_mode(target.is_inference()):
            target.detach().copy_(source)

    def mark_written(self, array: torch.Tensor) -> None:
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)

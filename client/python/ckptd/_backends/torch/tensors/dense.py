"""Dense torch tensors as named bytes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ckptd import _native
from ckptd._backends.torch.tensors import cuda, sharded
from ckptd._backends.torch.tensors.sharded import part_of
from ckptd._state import names
from ckptd._state.arrays import HOST, Backend, Layout, Placement, RefusalError, View, dense_order
from ckptd._state.shards import Part
from ckptd._state.tree import Array
from ckptd.errors import DamagedError, InvalidError, UnsupportedError

DTYPES = {str(v)[len("torch.") :]: v for v in vars(torch).values() if isinstance(v, torch.dtype)}
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Dtypes that the format lacks are stored as integers of their size.
_ELEMENTS = {dtype: name for name, dtype in DTYPES.items() if name not in _native.DTYPES}
_STORED_NAMES = {
    dtype: str(_INTEGERS[dtype.itemsize])[len("torch.") :] if dtype in _ELEMENTS else name
    for name, dtype in DTYPES.items()
    if not name.startswith(("qint", "quint"))
}
# A complex tensor may be a lazy conjugate.
_ORDINARY_NAMES = {
    dtype: name
    for dtype, name in _STORED_NAMES.items()
    if dtype not in _ELEMENTS and not dtype.is_complex
}
_ZERO_MARKS = frozenset(("ds_id", "ds_numel", "ds_shape", "ds_status", "ds_tensor"))
_LARGEST_PLACEHOLDER_BYTES = 8
_LARGEST_ELEMENT_BYTES = 16
_new_layout = functools.partial(tuple.__new__, Layout)


def has_zero_marks(tensor: torch.Tensor) -> bool:
    return not _ZERO_MARKS.isdisjoint(tensor.__dict__)


def check_gathered(tensor: torch.Tensor, key: str | None = None) -> None:
    """ZeRO-3 leaves a parameter with no elements, or one, between its uses."""
    if not has_zero_marks(tensor):
        return
    marks = vars(tensor)
    whole = torch.Size(marks["ds_shape"]).numel() if "ds_shape" in marks else marks.get("ds_numel")
    if tensor.numel() == 0 if whole is None else tensor.numel() != whole:
        raise RefusalError(
            "it is a ZeRO-3 placeholder, whose data is spread over the ranks; gather it first",
            key,
        )


def _refusal(tensor: torch.Tensor) -> RefusalError:
    if torch.nn.parameter.is_lazy(tensor):
        return RefusalError("it is not initialised yet; run the module once first")
    if type(tensor) not in PLAIN_TYPES:
        check_gathered(tensor)
        return RefusalError(
            f"it is a {names.of_type(tensor)}, a tensor subclass whose data may be elsewhere; "
            "pass a plain tensor, or call ckptd.register(cls, encode, decode)"
        )
    if tensor.is_nested:
        return RefusalError("it is a nested tensor; pass the list that unbind() gives")
    if tensor.layout is not torch.strided:
        return RefusalError(f"its layout is {tensor.layout}, not that of a dense tensor")
    return RefusalError(f"its dtype is {tensor.dtype}, which is quantized")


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
        if offset := tensor.storage_offset():
            span_bytes += int(offset) * tensor.element_size()
        if address and span_bytes <= tensor.untyped_storage().nbytes():
            return address
    except RuntimeError as error:
        raise RefusalError(f"its memory cannot be reached ({error})") from error
    raise RefusalError("its storage has been freed; gather or materialise it first")


def _span_bytes(tensor: torch.Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((extent - 1) * stride for extent, stride in steps)) * tensor.element_size()


@functools.lru_cache(maxsize=64)
def _usable(device: Any) -> torch.device:
    try:
        where = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidError(f"device {device!r} cannot be used: {error}") from error
    if where.type not in ("cpu", "cuda"):
        raise InvalidError(f"device must be the CPU or a CUDA device, not {device!r}")
    if where.type == "cuda" and not torch.cuda.is_available():
        raise InvalidError(f"device {device!r} cannot be used: torch finds no CUDA device")
    return where


def named_dtype(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise UnsupportedError(f"torch {torch.__version__} has no dtype {name}")
    return DTYPES[name]


def stored_dtype(dtype: str, attributes: dict[str, Any]) -> torch.dtype:
    """Of the tensor that an entry of `dtype` holds."""
    element = named_dtype(str(attributes.get("dtype", dtype)))
    if _STORED_NAMES.get(element) != dtype:
        raise DamagedError(f"{dtype} cannot hold a tensor of {element}")
    return element


@functools.lru_cache(maxsize=4096)
def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


@functools.lru_cache(maxsize=4096)
def _order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    return dense_order(shape, strides, 1)


def _checked_strides(strides: Any, shape: tuple[int, ...], dense: bool) -> list[int]:
    if (
        not isinstance(strides, list)
        or len(strides) != len(shape)
        or not all(type(stride) is int and 0 <= stride < 2**62 for stride in strides)
        or (dense and _order(shape, tuple(strides)) is None)
    ):
        raise DamagedError(f"a tensor of {list(shape)} cannot have the strides {strides!r:.80}")
    return strides


def _shape(tensor: Any) -> tuple[int, ...] | None:
    """None for a tensor that has none yet, or no regular one."""
    if sharded.is_distributed(tensor):
        return tuple(tensor.shape)
    return None if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)


def _own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """The numbers, flags and texts that the user's code has set on it, as in `tensor.count = 3`."""
    return {
        name: value
        for name, value in vars(tensor).items()
        if not name.startswith(("_", "ds_"))
        and (
            type(value) in (bool, int, str, type(None))
            or (type(value) is float and math.isfinite(value))
        )
    }


class TorchBackend(Backend):
    tag = "tensor"

    def as_array(self, value: Any) -> Any:
        if type(value) in PLAIN_TYPES or (part := part_of(value)) is None:
            return value
        return part.array

    def part(self, value: Any) -> Part | None:
        return part_of(value)

    def ordinary_layout(self, value: Any) -> Layout | None:
        if type(value) is not torch.Tensor or value.requires_grad or value.__dict__:
            return None
        try:
            size_bytes, address, storage = value.nbytes, value.data_ptr(), value.untyped_storage()
            if (
                not (size_bytes and address and value.is_contiguous())
                or address + size_bytes > (start := storage.data_ptr()) + storage.nbytes()
                or not start
                or value.is_neg()
            ):
                return None
            shape, device = value.shape, HOST if value.is_cpu else _device(value)
            if (1 in shape and value.stride() != row_major_strides(shape)) or (
                device != HOST and cuda.is_staged_by_torch(value)
            ):
                return None
            return _new_layout(
                (_ORDINARY_NAMES[value.dtype], shape, address, size_bytes, device, None)
            )
        except (RuntimeError, KeyError, RefusalError):  # a sparse or nested one has no such memory
            return None

    def layout(self, array: torch.Tensor) -> Layout:
        if type(array) not in PLAIN_TYPES or array.layout is not torch.strided or array.is_nested:
            raise _refusal(array)
        dtype = _STORED_NAMES.get(array.dtype)
        if dtype is None:
            raise _refusal(array)
        device = HOST if array.is_cpu else _device(array)
        size_bytes = array.nbytes
        if size_bytes <= _LARGEST_PLACEHOLDER_BYTES and vars(array):
            check_gathered(array)
        if size_bytes == 0:
            return Layout(dtype, array.shape, 0, 0, HOST, None)
        is_as_stored = not (array.is_conj() or array.is_neg() or cuda.is_staged_by_torch(array))
        if is_as_stored and array.is_contiguous():
            address = _address(array, size_bytes)
            return _new_layout((dtype, array.shape, address, size_bytes, device, None))
        span_bytes = _span_bytes(array)
        address = _address(array, span_bytes)
        strides = array.stride()
        view = View(address, address + span_bytes, (strides, array.is_conj(), array.is_neg()))
        if is_as_stored:
            view = View(*view[:3], _order(array.shape, strides), strides)
        return Layout(dtype, array.shape, address, size_bytes, device, view)

    def copier(self, timeout_s: float) -> Callable[[Any], Any]:
        return cuda.Temporaries(timeout_s).dense

    def stream(self, device: int) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    def element(self, array: torch.Tensor) -> Any:
        return _ELEMENTS.get(array.dtype)

    def attributes(self, array: torch.Tensor) -> dict[str, Any] | None:
        attributes: dict[str, Any] = {}
        if type(array) is torch.nn.Parameter:
            attributes = {"parameter": True, "requires_grad": array.requires_grad}
        elif array.requires_grad:
            attributes = {"requires_grad": True}
        if array.dtype in _ELEMENTS:
            attributes["dtype"] = _ELEMENTS[array.dtype]
        shape, strides = array.shape, array.stride()
        if strides != row_major_strides(shape) and _order(shape, strides) is not None:
            attributes["strides"] = strides
        if type(array) is torch.Tensor and (own := _own_attributes(array)):
            attributes["python"] = own
        return attributes or None

    def set_own_attributes(self, value: Any, attributes: dict[str, Any]) -> None:
        if type(attributes) is not dict:
            raise DamagedError(f"a tensor cannot have the attributes {attributes!r:.80}")
        if type(value) is torch.Tensor:
            vars(value).update(attributes)

    def sharding(self, value: Any) -> str:
        return sharded.describe_sharding(value)

    def allocate(
        self, dtype: str, shape: tuple[int, ...], attributes: dict[str, Any], device: Any
    ) -> torch.Tensor:
        element, where = stored_dtype(dtype, attributes), _usable(device)
        if "strides" not in attributes:
            return torch.empty(shape, dtype=element, device=where)
        strides = _checked_strides(attributes["strides"], shape, dense=True)
        return torch.empty_strided(shape, strides, dtype=element, device=where)

    def allocate_views(
        self, views: list[tuple[str, tuple[int, ...], dict[str, Any]]], device: Any
    ) -> list[Any]:
        first_byte = min(attributes["view"].offset_bytes for _, _, attributes in views)
        first_byte -= first_byte % _LARGEST_ELEMENT_BYTES
        places, size_bytes = [], 0
        for dtype, shape, attributes in views:
            element, view = stored_dtype(dtype, attributes), attributes["view"]
            strides = view.strides or attributes.get("strides") or list(row_major_strides(shape))
            steps = zip(shape, _checked_strides(strides, shape, dense=False), strict=True)
            offset = (view.offset_bytes - first_byte) // element.itemsize
            end = offset + 1 + sum((extent - 1) * stride for extent, stride in steps)
            size_bytes = max(size_bytes, end * element.itemsize)
            places.append((element, offset, shape, strides))
        memory = torch.empty(size_bytes, dtype=torch.uint8, device=_usable(device))
        return [
            memory.new_empty(0, dtype=element).set_(memory.untyped_storage(), *place)
            for element, *place in places
        ]

    def device_for(self, was_on_cuda: bool, counterpart: Any, beside: Any) -> Any:
        if counterpart is not None and 0 not in (_shape(counterpart) or ()):
            return counterpart.device if counterpart.is_cuda else "cpu"
        if was_on_cuda and beside is not None:
            return beside.device if beside.is_cuda else "cpu"
        return "cuda" if was_on_cuda and torch.cuda.is_available() else "cpu"

    def new_shard(self, node: Array, counterpart: Any, placement: Placement) -> Any:
        """Beside a DTensor, an optimizer's moments are DTensors too, also if they were not."""
        entry, parameter = node.entry, placement.beside
        dtype = stored_dtype(entry.dtype, node.attributes)
        is_sharded = sharded.is_distributed(counterpart)
        if counterpart is not None and _shape(counterpart) == entry.shape:
            return sharded.empty_like(counterpart, dtype) if is_sharded else None
        if sharded.is_dtensor(parameter):
            is_moment = entry.shape == parameter.shape and not entry.name.endswith("/step")
            if node.attributes.get("distributed") or (is_moment and not placement.keeps_plain):
                return sharded.empty_beside(parameter, entry.shape, dtype)
        elif is_sharded:
            raise RefusalError(
                f"saved with shape {list(entry.shape)}, but the live one has the shape "
                f"{list(counterpart.shape)} and is sharded"
            )
        return None

    def decorate(self, array: torch.Tensor, attributes: dict[str, Any]) -> torch.Tensor:
        requires_grad, parameter = bool(attributes.get("requires_grad")), "parameter" in attributes
        if (array.requires_grad, type(array) is torch.nn.Parameter) == (requires_grad, parameter):
            return array
        if parameter:
            return torch.nn.Parameter(array.detach(), requires_grad)
        return array.detach().requires_grad_(requires_grad)

    def repeats(self, array: torch.Tensor) -> list[int]:
        steps = enumerate(zip(array.shape, array.stride(), strict=True))
        return [axis for axis, (extent, stride) in steps if extent > 1 and not stride]

    def assign(self, target: torch.Tensor, index: tuple[Any, ...], source: torch.Tensor) -> None:
        with torch.inference_mode(target.is_inference()):
            block = target.detach()[index]
            for axis in self.repeats(block):
                block, source = block.narrow(axis, 0, 1), source.narrow(axis, 0, 1)
            cuda.copy_bits(block, source)

    def mark_written(self, arrays: list[Any]) -> None:
        tracked = [array for array in arrays if not array.is_inference()]
        try:
            torch.autograd.graph.increment_version(tracked)
        except (TypeError, RuntimeError):  # older releases take one at a time
            for array in tracked:
                torch.autograd.graph.increment_version(array)


BACKEND = TorchBackend()

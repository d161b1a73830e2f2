"""Reads where an array's memory is from its DLPack capsule."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from dataclasses import dataclass
from typing import Any

from ckptd._state.arrays import HOST

_HOST_DEVICES = (1, 3)  # plain and pinned
_CUDA_DEVICES = (2, 13)  # plain and managed
_LEGACY_STREAM = 1
_READ_ONLY_OR_COPIED = 0b11
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_OTHER_TYPES = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass
class Export:
    """The capsule is never consumed, so the memory lives for as long as this does."""

    capsule: Any
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...] | None  # None if it is dense and row-major
    address: int
    device: int
    writable: bool


def _capsule(value: Any) -> Any:
    """Work that is queued on a CUDA array is ordered before the legacy default stream."""
    on_cuda = value.__dlpack_device__()[0] in _CUDA_DEVICES
    options = {"stream": _LEGACY_STREAM} if on_cuda else {}
    try:
        return value.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return value.__dlpack__(**options)


def _strides_bytes(tensor: _Tensor, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    if not tensor.strides or 0 in shape:
        return None
    strides, expected = tensor.strides[: len(shape)], 1
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent > 1 and stride != expected:
            return tuple(step * tensor.bits // 8 for step in strides)
        expected *= extent
    return None


def export(value: Any) -> Export:
    """Raises BufferError, or whatever the array's library does, if it cannot be had."""
    capsule = _capsule(value)
    name = _name_of(capsule)
    pointer = _pointer_of(capsule, name)
    if name == b"dltensor":
        tensor, writable = _Tensor.from_address(pointer), hasattr(value, "__setitem__")
    elif name == b"dltensor_versioned" and (header := _Versioned.from_address(pointer)).major == 1:
        tensor, writable = header.tensor, not header.flags & _READ_ONLY_OR_COPIED
    else:
        raise BufferError("its DLPack capsule is of an unknown version")
    sized = _SIZED_TYPES.get(tensor.code)
    dtype = f"{sized}{tensor.bits}" if sized else _OTHER_TYPES.get(tensor.code)
    if dtype is None or tensor.lanes != 1 or tensor.bits % 8:
        raise BufferError("its dtype is not supported")
    if tensor.device_type not in (*_HOST_DEVICES, *_CUDA_DEVICES):
        raise BufferError("it is neither in host memory nor on a CUDA device")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    return Export(
        capsule,
        dtype,
        tensor.bits // 8,
        shape,
        _strides_bytes(tensor, shape),
        (tensor.data or 0) + tensor.byte_offset,
        HOST if tensor.device_type in _HOST_DEVICES else tensor.device_id,
        writable,
    )

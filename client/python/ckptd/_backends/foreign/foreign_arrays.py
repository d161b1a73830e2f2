"""Arrays of other libraries, through DLPack or the buffer protocol. They load as NumPy arrays.

One in host memory is viewed as a NumPy array, and a dense one on a CUDA device as its export.
"""

import math
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from ckptd._backends.foreign import dlpack
from ckptd._backends.foreign.dlpack import Export
from ckptd._backends.numpy.ndarrays import NumpyBackend, named_dtype
from ckptd._state import names
from ckptd._state.arrays import HOST, Layout, RefusalError


def _is_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def _host_view(export: Export) -> Any:
    dtype = named_dtype(export.dtype)
    if 0 in export.shape:
        return np.empty(export.shape, dtype)
    interface = {
        "version": 3,
        "shape": export.shape,
        "strides": export.strides_bytes,
        "typestr": f"|V{export.item_bytes}",
        "data": (export.address, not export.writable),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=export)).view(dtype)


def _host_copy(value: Any) -> Any:
    """For an array that is sharded, strided on a device, or of a dtype that DLPack lacks."""
    if hasattr(value, "__cuda_array_interface__") and hasattr(type(value), "get"):
        copy = value.get()
    elif hasattr(type(value), "__array__"):
        copy = np.asarray(value).view()
    else:
        return None
    copy.flags.writeable = False
    return copy


def _through_dlpack(value: Any) -> Any:
    try:
        export = dlpack.export(value)
        export.writable &= not _is_jax(value)
        if export.device == HOST:
            return _host_view(export)
        if export.strides_bytes is not None:
            raise BufferError("it is not contiguous")
        return export
    except Exception:
        if (copy := _host_copy(value)) is None:
            raise
        return copy


class ForeignBackend(NumpyBackend):
    orders_later_work = False

    def as_array(self, value: Any) -> Any:
        try:
            if hasattr(type(value), "__dlpack__"):
                return _through_dlpack(value)
            return np.asarray(memoryview(value))
        except Exception as error:
            raise RefusalError(
                f"the memory of this {names.of_type(value)} cannot be reached ({error}); "
                "convert it to a NumPy array"
            ) from error

    def convert(self, array: Any, like: Any) -> Any:
        if _is_jax(like):
            jax = sys.modules["jax"]
            if like.weak_type and (like.shape, like.dtype) == (array.shape, array.dtype):
                array = jax.lax.full_like(like, array)  # or it would widen what it is added to
            return jax.device_put(array, like.sharding if like.committed else None)
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().asarray(array)
        library = sys.modules.get(type(like).__module__.partition(".")[0])
        return getattr(library, "asarray", np.asarray)(array)

    def immutable(self, array: Any) -> bool:
        return not array.writable if isinstance(array, Export) else super().immutable(array)

    def layout(self, array: Any) -> Layout:
        if not isinstance(array, Export):
            return super().layout(array)
        size_bytes = math.prod(array.shape) * array.item_bytes
        device = array.device if size_bytes else HOST
        return Layout(array.dtype, array.shape, array.address, size_bytes, device, None)

    def element(self, array: Any) -> Any:
        return None if isinstance(array, Export) else super().element(array)

    def attributes(self, array: Any) -> dict[str, Any] | None:
        return None if isinstance(array, Export) else super().attributes(array)


BACKEND = ForeignBackend()

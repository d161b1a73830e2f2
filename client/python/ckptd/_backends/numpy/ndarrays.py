"""NumPy arrays as named bytes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ckptd import _native
from ckptd._state.arrays import HOST, Backend, Layout, RefusalError, View, await_pinned, dense_order
from ckptd.errors import DamagedError, UnsupportedError

_STORED = frozenset(_native.DTYPES[1:])


def named_dtype(name: str) -> np.dtype[Any]:
    """bfloat16 and the 8-bit floats come from the ml_dtypes package."""
    if name in _STORED and name != "complex32" and not name.startswith(("bf", "float8", "float4")):
        return np.dtype(name)
    try:
        import ml_dtypes

        cls = vars(ml_dtypes).get(name)
    except ImportError:
        cls = None
    if not (isinstance(cls, type) and issubclass(cls, np.generic)):
        raise UnsupportedError(f"NumPy has no dtype {name}; it takes torch or ml_dtypes")
    return np.dtype(cls)


def describe(dtype: np.dtype[Any]) -> Any:
    """The dtype as JSON data."""
    if dtype.subdtype is not None:
        return {"base": describe(dtype.subdtype[0]), "shape": list(dtype.subdtype[1])}
    if dtype.names is not None and dtype.fields is not None:
        fields: list[Any] = [dtype.fields[name] for name in dtype.names]
        return {
            "names": list(dtype.names),
            "formats": [describe(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [str(field[2]) if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if dtype.type.__module__.startswith("ml_dtypes"):
        return {"ml_dtypes": dtype.name}
    if dtype.type.__module__ != "numpy":
        raise RefusalError(f"its dtype {dtype} is not supported; convert it to another")
    return dtype.str


def from_description(description: Any) -> np.dtype[Any]:
    if isinstance(description, str):
        return np.dtype(description)
    if "ml_dtypes" in description:
        return named_dtype(description["ml_dtypes"])
    if "base" in description:
        return np.dtype((from_description(description["base"]), tuple(description["shape"])))
    fields: Any = {**description, "formats": list(map(from_description, description["formats"]))}
    dtype: np.dtype[Any] = np.dtype(fields)
    return dtype


@functools.lru_cache(maxsize=256)
def _stored_name(dtype: np.dtype[Any]) -> str | None:
    """None for a dtype whose elements are stored as their bytes."""
    return dtype.name if dtype.isnative and dtype.name in _STORED else None


def _as_stored(array: Any) -> Any:
    if _stored_name(array.dtype):
        return array
    if array.dtype.itemsize == 0:
        return np.empty((*array.shape, 0), np.uint8)
    return array[..., np.newaxis].view(np.uint8)


class NumpyBackend(Backend):
    tag = "ndarray"

    def immutable(self, array: Any) -> bool:
        return not array.flags.writeable

    def layout(self, array: Any) -> Layout:
        if array.dtype.hasobject:
            raise RefusalError(f"its dtype {array.dtype} holds objects; pass them as a list")
        dtype = _stored_name(array.dtype)
        if dtype is None:
            describe(array.dtype)
            dtype, array = "uint8", _as_stored(array)
        if array.nbytes == 0:
            return Layout(dtype, array.shape, 0, 0, HOST, None)
        address, view = array.ctypes.data, None
        if not array.flags.c_contiguous:
            steps = zip(array.shape, array.strides, strict=True)
            reaches = [(extent - 1) * stride for extent, stride in steps]
            start = address + sum(reach for reach in reaches if reach < 0)
            end = start + sum(map(abs, reaches)) + array.itemsize
            order = dense_order(array.shape, array.strides, array.itemsize)
            view = View(start, end, array.strides, order)
        return Layout(dtype, array.shape, address, array.nbytes, HOST, view)

    def copier(self, timeout_s: float) -> Callable[[Any], Any]:
        def copy(array: Any) -> Any:
            await_pinned([array], timeout_s)
            return np.ascontiguousarray(_as_stored(array))

        return copy

    def stream(self, device: int) -> int:
        return 0

    def element(self, array: Any) -> Any:
        return None if _stored_name(array.dtype) else describe(array.dtype)

    def attributes(self, array: Any) -> dict[str, Any] | None:
        attributes: dict[str, Any] = {}
        if (element := self.element(array)) is not None:
            attributes["dtype"] = element
        if array.flags.fnc:
            attributes["order"] = "F"
        return attributes or None

    def allocate(
        self, dtype: str, shape: tuple[int, ...], attributes: dict[str, Any], device: Any
    ) -> Any:
        order: Any = "F" if attributes.get("order") == "F" else "C"
        if "dtype" not in attributes:
            return np.empty(shape, named_dtype(dtype), order)
        try:
            element = from_description(attributes["dtype"])
        except (TypeError, ValueError, KeyError) as error:
            raise UnsupportedError(f"NumPy has no dtype {attributes['dtype']!r:.80}") from error
        if element.hasobject or (dtype, shape[-1:]) != ("uint8", (element.itemsize,)):
            raise DamagedError(f"{dtype} {list(shape)} cannot hold an array of {element}")
        return np.ndarray(shape[:-1], element, order=order)

    def repeats(self, array: Any) -> list[int]:
        steps = enumerate(zip(array.shape, array.strides, strict=True))
        return [axis for axis, (extent, stride) in steps if extent > 1 and not stride]

    def assign(self, target: Any, index: tuple[Any, ...], source: Any) -> None:
        _as_stored(target)[(*index, ...)] = source


BACKEND = NumpyBackend()

"""What the package needs from an array library, and the choice of one for a value or a tag."""

import array as stdlib_array
import functools
import importlib.util
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ckptd import _plugins
from ckptd._state import registry
from ckptd._state.shards import NO_REPLICA, WHOLE, Part, Region, Replica
from ckptd.errors import UnsupportedError

HOST = -1
OPAQUE = "bytes"
TAGS = ("tensor", "ndarray")
TIMEOUT_S = 300.0  # of a wait for a device, where the caller has none

# What the extension takes: (name, dtype, shape, data, size_bytes, device, stream), which may go on
# with (part, offset, extent), then with a Replica, and then with the order of the axes in memory;
# or (name, alias_of); or for a view in a zip, (name, dtype, shape, alias_of, view).
Row: TypeAlias = tuple[Any, ...]
_ALL = (WHOLE, (), ())

_NO_ARRAYS = (bytes, bytearray, memoryview, stdlib_array.array, type)
_MOST_CACHED_TYPES = 1024


class RefusalError(Exception):
    """Why a value cannot be used. The catcher adds the key path, and `key` below it."""

    def __init__(self, reason: str, key: str | None = None) -> None:
        super().__init__(reason)
        self.key = key


class View(NamedTuple):
    """How an array differs from its values in row-major order."""

    start: int  # the addresses between which its elements lie
    end: int
    how: Hashable
    # The axes from outermost to innermost, if the elements fill that memory. A save then copies it.
    order: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None  # in elements, if they alone say where its values are


class Placement(NamedTuple):
    """Where a restore puts the arrays that it hands to an object."""

    in_place: bool = True  # whether the object's own arrays are read into
    beside: Any = None  # the parameter whose device and sharding new arrays follow
    keeps_plain: bool = False  # whether an array that was saved unsharded stays so beside shards


def dense_order(shape: Sequence[int], strides: Sequence[int], unit: int) -> tuple[int, ...] | None:
    """The axes from outermost to innermost. None if the elements overlap or leave gaps."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != unit:
            return None
        unit *= shape[axis]
    return tuple(order)


class Layout(NamedTuple):
    """Where an array's elements are. Arrays that are not empty are tied if these are equal."""

    dtype: str  # as stored
    shape: tuple[int, ...]
    address: int
    size_bytes: int
    device: int  # a CUDA ordinal, or HOST
    view: View | None


class Backend(ABC):
    """One array library. All but `as_array`, `part` and `convert` take what `as_array` gave."""

    tag: str
    orders_later_work = True  # whether the caller's later writes on a device wait for a save

    def as_array(self, value: Any) -> Any:
        """An array with the value's memory. Raises RefusalError if there is none."""
        return value

    def part(self, value: Any) -> Part | None:
        """What the value is of a tensor that several ranks hold, if it is such a one."""
        return None

    def convert(self, array: Any, like: Any) -> Any:
        """A filled array from `allocate`, as a replacement for the immutable value `like`."""
        return array

    def immutable(self, array: Any) -> bool:
        """Whether a restore replaces the array, and never writes to it."""
        return False

    def ordinary_layout(self, value: Any) -> Layout | None:
        """A quick answer for a value that is its own array, is not empty, and has neither a view
        nor attributes. It may be None for any value, and never raises.
        """
        return None

    @abstractmethod
    def layout(self, array: Any) -> Layout:
        """Raises RefusalError for an array whose values are not simply in memory."""

    @abstractmethod
    def copier(self, timeout_s: float) -> Callable[[Any], Any]:
        """For one save: what gives an array's values in one whose layout has no view."""

    @abstractmethod
    def stream(self, device: int) -> int:
        """The CUDA stream on which the caller now works."""

    @abstractmethod
    def element(self, array: Any) -> Any:
        """The array's dtype as JSON data, if it is not the stored one. Otherwise None."""

    @abstractmethod
    def attributes(self, array: Any) -> dict[str, Any] | None:
        """What `allocate` and `decorate` need, as JSON data. "dtype" is the `element`."""

    @abstractmethod
    def allocate(
        self, dtype: str, shape: tuple[int, ...], attributes: dict[str, Any], device: Any
    ) -> Any:
        """An array with undefined values. With no attributes, its layout has no view."""

    def allocate_views(
        self, views: list[tuple[str, tuple[int, ...], dict[str, Any]]], device: Any
    ) -> list[Any]:
        """`allocate` for arrays that overlap, as the attribute "view" of each says."""
        return [self.allocate(*view, device) for view in views]

    def device_for(self, was_on_cuda: bool, counterpart: Any, beside: Any) -> Any:
        """The device of an array that a restore makes. The live values may be None."""
        return "cpu"

    def new_shard(self, node: Any, counterpart: Any, placement: Placement) -> Any:
        """A sharded value to read the Array `node` into, if a whole one could not take its place.

        Raises RefusalError if none fits.
        """
        return None

    def decorate(self, array: Any, attributes: dict[str, Any]) -> Any:
        """An array with the same memory and those attributes; itself if it has them."""
        return array

    def set_own_attributes(self, value: Any, attributes: dict[str, Any]) -> None:
        """Give a restored value the Python attributes that the saved one had."""
        return

    def sharding(self, value: Any) -> str:
        """Of a value that has a `part`. Equal for values that are divided in the same way."""
        return type(value).__name__

    @abstractmethod
    def repeats(self, array: Any) -> list[int]:
        """The axes along which an array with a view has one element many times over."""

    @abstractmethod
    def assign(self, target: Any, index: tuple[Any, ...], source: Any) -> None:
        """Copy stored elements into a block of the target. `index` follows the stored shape."""

    def mark_written(self, arrays: list[Any]) -> None:
        """Note that the arrays' memory was changed behind the library's back."""
        return


class Table:
    """Rows for one call into the library, and the arrays that own their memory."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.size_bytes = 0
        self.host_arrays: list[Any] = []
        self.device_arrays: list[Any] = []
        self.needs_fence = False
        self._streams: dict[tuple[Backend, int], int] = {}

    def keep(self, array: Any, layout: Layout) -> None:
        (self.host_arrays if layout.device == HOST else self.device_arrays).append(array)

    def add(
        self, name: str, backend: Backend, array: Any, layout: Layout, region: Region | None = None
    ) -> None:
        """`layout` has no view, or one with an order."""
        dtype, shape, address, size_bytes, device, view = layout
        if device == HOST:
            stream = 0
            self.host_arrays.append(array)
        else:
            stream = self._stream(backend, device)
            self.device_arrays.append(array)
        if region is None and view is None:
            self.rows.append((name, dtype, shape, address, size_bytes, device, stream))
        else:
            shape, *part = region or (shape, *_ALL)
            order = () if view is None else (*NO_REPLICA, view.order)
            self.rows.append(
                (name, dtype, shape, address, size_bytes, device, stream, *part, *order)
            )
        self.size_bytes += size_bytes

    def mark_replicas(self, replicas: dict[str, Replica]) -> None:
        """Say, by name, which rows other ranks hold too."""
        for index, row in enumerate(self.rows):
            if (replica := replicas.get(row[0], NO_REPLICA)) != NO_REPLICA:
                self.rows[index] = (*row[:7], *(row[7:10] or _ALL), *replica, *row[13:])

    def add_opaque(self, name: str, data: bytes | bytearray) -> None:
        self.rows.append((name, OPAQUE, (len(data),), data, len(data), HOST, 0))
        self.size_bytes += len(data)

    def _stream(self, backend: Backend, device: int) -> int:
        if (backend, device) not in self._streams:
            self._streams[backend, device] = backend.stream(device)
            self.needs_fence |= not backend.orders_later_work
        return self._streams[backend, device]


def await_pinned(host_arrays: list[Any], timeout_s: float) -> None:
    """Return once no device is still copying to or from these arrays for the calling thread."""
    for plugin in _plugins.DEVICE_COPIES.active():
        plugin.await_pinned(host_arrays, timeout_s)


def is_installed(module: str) -> bool:
    if module in sys.modules:
        return sys.modules[module] is not None
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def _backend(library: str) -> Backend:
    backend: Backend = _plugins.ARRAYS.load(library).BACKEND
    return backend


@functools.cache
def backend_for_tag(tag: str) -> Backend:
    """The library that rebuilds nodes with this tag. NumPy stands in for an absent torch."""
    if tag == "tensor" and is_installed("torch"):
        return _backend("torch")
    if not is_installed("numpy"):
        needs = "torch or NumPy" if tag == "tensor" else "NumPy"
        raise UnsupportedError(f"loading an array needs {needs}, which is not installed")
    return _backend("numpy")


def _exports_memory(value: Any) -> bool:
    if hasattr(type(value), "__dlpack__"):
        return True
    try:
        memoryview(value).release()
    except (TypeError, ValueError, BufferError):
        return False
    return True


def _choose(value: object) -> Backend | None:
    """A library that was never imported cannot have made the value."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(value, torch.Tensor | Part):
        return backend_for_tag("tensor")
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        return backend_for_tag("ndarray") if type(value) in (numpy.ndarray, numpy.memmap) else None
    if isinstance(value, _NO_ARRAYS) or not _exports_memory(value) or not is_installed("numpy"):
        return None
    return _backend("foreign")


_chosen: dict[type, Backend | None] = {}


def backend_for(value: object) -> Backend | None:
    """The library whose array this is."""
    cls = type(value)
    if cls in registry.CODECS:
        return None
    try:
        return _chosen[cls]
    except KeyError:
        if len(_chosen) > _MOST_CACHED_TYPES:
            _chosen.clear()
        backend = _chosen[cls] = _choose(value)
        return backend

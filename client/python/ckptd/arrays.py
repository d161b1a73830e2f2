"""What the package needs from an array library, and the choice of one for a value or a tag."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

from ckptd.errors import UnsupportedError

HOST = -1
OPAQUE = "bytes"

# What the extension takes: (name, dtype, shape, data, size_bytes, device, stream), or
# (name, alias_of).
Row: TypeAlias = (
    tuple[str, str, tuple[int, ...], int | bytes | bytearray, int, int, int] | tuple[str, str]
)


class RefusalError(Exception):
    """Why a value cannot be used. The catcher adds the key path."""


class Layout(NamedTuple):
    """Where an array's elements are. Arrays that are not empty are tied if these are equal."""

    dtype: str
    shape: tuple[int, ...]
    address: int
    size_bytes: int
    device: int  # a CUDA ordinal, or HOST
    view: Hashable  # None if the bytes at `address` are the values in row-major order


class Backend(ABC):
    """One array library."""

    tag: str

    @abstractmethod
    def layout(self, array: Any) -> Layout:
        """Raises RefusalError for an array whose values are not simply in memory."""

    @abstractmethod
    def dense(self, array: Any) -> Any:
        """The same values in an array whose layout has no view."""

    @abstractmethod
    def stream(self, device: int) -> int:
        """The CUDA stream on which the caller now works."""

    @abstractmethod
    def attributes(self, array: Any) -> dict[str, Any] | None:
        """What `decorate` needs, as JSON data."""

    @abstractmethod
    def allocate(self, dtype: str, shape: tuple[int, ...], device: Any) -> Any:
        """A dense array with undefined values."""

    @abstractmethod
    def decorate(self, array: Any, attributes: dict[str, Any]) -> Any:
        """An array with those attributes and the same memory."""

    @abstractmethod
    def writable(self, array: Any) -> bool:
        """Whether each element can be given a value of its own."""

    @abstractmethod
    def assign(self, target: Any, source: Any) -> None:
        """Copy the values."""

    @abstractmethod
    def mark_written(self, array: Any) -> None:
        """Note that the array's memory was changed behind the library's back."""


class Table:
    """Rows for one call into the library, and the arrays that own their memory."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.size_bytes = 0
        self.host_arrays: list[Any] = []
        self.device_arrays: list[Any] = []
        self._streams: dict[tuple[Backend, int], int] = {}

    def keep(self, array: Any, layout: Layout) -> None:
        (self.host_arrays if layout.device == HOST else self.device_arrays).append(array)

    def add(self, name: str, backend: Backend, array: Any, layout: Layout) -> None:
        """`layout` has no view."""
        dtype, shape, address, size_bytes, device, _ = layout
        stream = 0 if device == HOST else self._stream(backend, device)
        self.rows.append((name, dtype, shape, address, size_bytes, device, stream))
        self.size_bytes += size_bytes
        self.keep(array, layout)

    def add_opaque(self, name: str, data: bytes | bytearray) -> None:
        self.rows.append((name, OPAQUE, (len(data),), data, len(data), HOST, 0))
        self.size_bytes += len(data)

    def _stream(self, backend: Backend, device: int) -> int:
        if (backend, device) not in self._streams:
            self._streams[backend, device] = backend.stream(device)
        return self._streams[backend, device]


@functools.cache
def backend_for_tag(tag: str) -> Backend:
    """The library that rebuilds nodes with this tag."""
    try:
        from ckptd.adapters.torch_tensors import TorchBackend
    except ImportError as error:
        raise UnsupportedError(f"loading a {tag} needs torch: {error}") from error
    return TorchBackend()


def backend_for(value: object) -> Backend | None:
    """The library whose array this is. One that was never imported cannot have made it."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return backend_for_tag("tensor")
    return None

"""The part of CUDA that only torch knows: its current streams, its allocator, and ROCm.

Nothing here starts CUDA, or creates a context on a device that has none.
"""

import contextlib
import ctypes
import time
from collections.abc import Iterator
from typing import Any

import torch

from ckptd.errors import InvalidError, WaitTimeoutError

_TEMPORARY_BYTES = 256 * 2**20  # on the devices, in one save
_BLOCK_BYTES = 32 * 2**20  # the part of that through which the remaining tensors reach the host
# torch's allocator rounds a size up, and leaves a short remainder with a large allocation.
_ROUNDING_BYTES = 512
_REMAINDER_BYTES = 2**20
_POLL_S = 0.0002
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_cuda: Any = torch.cuda  # much of it has no annotations


def devices_in_use() -> list[int]:
    """The devices on which this process has a context."""
    if not _cuda.is_initialized():
        return []
    return list(filter(torch._C._cuda_hasPrimaryContext, range(_cuda.device_count())))


def current_streams() -> list[torch.cuda.Stream]:
    """This thread's stream on each device in use, with that of its current device last."""
    devices = sorted(devices_in_use(), key=lambda device: device == _cuda.current_device())
    return [_cuda.current_stream(device) for device in devices]


@contextlib.contextmanager
def on_stream(*streams: torch.cuda.Stream) -> Iterator[None]:
    """Make each stream current on its device, and the last one's device the current device.

    To work for another thread, pass all that `current_streams` returned there, which may be none.
    A new thread starts on device 0, and `torch.cuda.stream` creates a context there by going back
    to it. This goes back only to a device that is in use.
    """
    if not streams:
        yield
        return
    previous_device = _cuda.current_device()
    previous_streams = [_cuda.current_stream(stream.device_index) for stream in streams]
    try:
        for stream in streams:
            _cuda.set_stream(stream)
        yield
    finally:
        for stream in previous_streams:
            _cuda.set_stream(stream)
        if previous_device in devices_in_use():
            _cuda.set_device(previous_device)


def _refuse_capture(device: int) -> None:
    with _cuda.device(device):
        if _cuda.is_current_stream_capturing():
            raise InvalidError(
                f"the current stream of cuda:{device} is capturing a graph; save and restore "
                "outside the capture"
            )


def _await_streams(devices: list[int], timeout_s: float, purpose: str) -> None:
    """torch's own ways to wait have no time limit, and do not end at Ctrl-C."""
    for device in devices:
        _refuse_capture(device)
    events = [_cuda.current_stream(device).record_event() for device in devices]
    for device, event in zip(devices, events, strict=True):
        deadline = time.monotonic() + timeout_s
        while not event.query():
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(
                    f"waited {timeout_s:g} s for the work queued on the current stream of "
                    f"cuda:{device}, {purpose}"
                )
            time.sleep(_POLL_S)


def _is_reached_by_streams(array: Any) -> bool:
    if isinstance(array, torch.Tensor):
        return array.is_cuda or array.is_pinned()
    if not array.size:
        return False
    first_byte = (ctypes.c_char * 1).from_address(array.ctypes.data)
    return torch.frombuffer(first_byte, dtype=torch.uint8).is_pinned()


def await_pinned(host_arrays: list[Any], timeout_s: float) -> None:
    """If any of these CPU tensors and NumPy arrays is pinned, wait for the current streams.

    A `non_blocking` copy may still be on its way to or from pinned memory. Call this before the
    host first reads or writes the arrays, strided ones included, on the thread whose streams
    count. Raises WaitTimeoutError, or InvalidError while a stream is capturing a graph.

    A CUDA tensor counts as pinned. Pass one that torch is about to fill from host memory, since
    that copy would wait for the stream without a limit.
    """
    devices = devices_in_use()
    if devices and any(map(_is_reached_by_streams, host_arrays)):
        _await_streams(devices, timeout_s, "which may still use the state's pinned or CUDA tensors")


def is_staged_by_torch(tensor: torch.Tensor) -> bool:
    """Whether it is on an AMD device, which torch calls CUDA and the library cannot reach.

    Treat such a tensor as one that is not dense, whatever its strides. A save passes it to
    `Temporaries.dense`, and a restore reads into host memory and assigns from there.
    """
    return torch.version.hip is not None and tensor.is_cuda


def copy_bits(target: torch.Tensor, source: torch.Tensor) -> None:
    """As integers where it can, since torch has no strided copy for some dtypes."""
    integers = _INTEGERS.get(target.element_size())
    if integers is None or any(t.is_conj() or t.is_neg() for t in (target, source)):
        target.copy_(source.view(target.dtype) if source.dtype != target.dtype else source)
    else:
        target.view(integers).copy_(source.view(integers))


def _contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    copy_bits(copy, tensor)
    return copy


def _copy_in_blocks(target: torch.Tensor, source: torch.Tensor) -> None:
    """Given a whole strided source, torch would first make all of it contiguous on the device."""
    if target.nbytes <= _BLOCK_BYTES:
        copy_bits(target, _contiguous_copy(source))
        return
    if rows := _BLOCK_BYTES // target[0].nbytes:
        blocks = zip(torch.split(target, rows), torch.split(source, rows), strict=True)
    else:
        blocks = zip(target.unbind(), source.unbind(), strict=True)
    for target_block, source_block in blocks:
        _copy_in_blocks(target_block, source_block)


def _allocated_bytes(size_bytes: int) -> int:
    """The most that torch's allocator sets aside for a tensor of this size."""
    rounded = -(-size_bytes // _ROUNDING_BYTES) * _ROUNDING_BYTES
    return rounded + _REMAINDER_BYTES if rounded > _REMAINDER_BYTES else rounded


class Temporaries:
    """One save's contiguous copies of the tensors that the library cannot read where they lie."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._room_bytes = _TEMPORARY_BYTES - _allocated_bytes(_BLOCK_BYTES)

    def dense(self, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous copy of a CPU or CUDA tensor, with its values at this place in the stream.

        The copy of a CUDA tensor is on its device while there is room, and otherwise in host
        memory, so ask the result where it is. Raises what `await_pinned` raises.
        """
        tensor = tensor.detach()
        if not tensor.is_cuda:
            await_pinned([tensor], self._timeout_s)
            return _contiguous_copy(tensor)
        size_bytes = _allocated_bytes(tensor.nbytes)
        if size_bytes <= self._room_bytes and not is_staged_by_torch(tensor):
            _refuse_capture(tensor.get_device())
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                copy = _contiguous_copy(tensor)
                self._room_bytes -= size_bytes
                return copy
            self._room_bytes = 0
        _await_streams([tensor.get_device()], self._timeout_s, "to copy a tensor to the host")
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        _copy_in_blocks(copy, tensor)
        return copy

"""Evenly spaced words of many tensors, which show a write that moves no version counter."""

from typing import Any

import torch

from ckptd._backends.torch.tensors.cuda import await_pinned

_WORDS = 64  # of each tensor, with its first and its last
_WORD_BYTES = 8
SMALLEST_BYTES = 2 * _WORD_BYTES  # holds an aligned word, wherever it starts


class Samples:
    """Taken when it is made, in the order of the device's current stream, and without waiting.

    One gather serves all the tensors, since a call for each would double the stall. So the caller
    must know that their memory is still in place.
    """

    def __init__(self, device: torch.device, addresses: list[int], sizes_bytes: list[int]) -> None:
        """The tensors are dense, and have SMALLEST_BYTES or more."""
        first = [-(-address // _WORD_BYTES) for address in addresses]
        last = [(a + n) // _WORD_BYTES - 1 for a, n in zip(addresses, sizes_bytes, strict=True)]
        base, end = min(first), max(last) + 1
        storage = torch._C._construct_storage_from_data_pointer(
            base * _WORD_BYTES, device, (end - base) * _WORD_BYTES
        )
        self._memory = torch.empty(0, dtype=torch.int64, device=device).set_(storage)
        starts, ends = (torch.tensor([first, last], device="cpu") - base).unsqueeze(2).unbind()
        self._places = starts + (ends - starts) * torch.arange(_WORDS, device="cpu") // (_WORDS - 1)
        self._stream: Any = None
        if device.type == "cuda":
            self._stream = torch.cuda.current_stream(device)
            self._places = self._places.pin_memory().to(device, non_blocking=True)
        self._taken = self._take()

    def _take(self) -> torch.Tensor:
        return self._memory.take(self._places).to("cpu", non_blocking=True)

    def first_change(self, timeout_s: float) -> int | None:
        """The position of a tensor whose words differ now. It waits for a device's stream."""
        if self._stream is None:
            now = self._take()
        else:
            torch.cuda.current_stream(self._memory.device).wait_stream(self._stream)
            await_pinned([now := self._take()], timeout_s)
        if torch.equal(now, self._taken):
            return None
        return int((now != self._taken).nonzero()[0, 0])

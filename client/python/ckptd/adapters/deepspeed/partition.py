"""A rank's own optimizer state, for an optimizer whose state cannot be split by parameter."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from ckptd._backends.torch.optim.optimizers import OptimizerHandler
from ckptd.adapters.deepspeed.layout import Buffer, Piece


class Partition:
    """The inner optimizer's own state dict. It fits only an engine with the same `layout`."""

    def __init__(self, optimizer: Any, buffers: list[Buffer]) -> None:
        self._optimizer = optimizer
        self._buffers = buffers

    def layout(self, name: Callable[[Piece], str]) -> str:
        def place(buffer: Buffer, piece: Piece) -> list[Any]:
            return [name(piece), *(piece[1:] if buffer.sharded else ())]

        return json.dumps([[b.group, *(place(b, p) for p in b.pieces)] for b in self._buffers])

    @contextlib.contextmanager
    def _with_parameters(self) -> Iterator[None]:
        """Between its steps, ZeRO-3 leaves the optimizer's groups empty."""
        empty = [n for n, group in enumerate(self._optimizer.param_groups) if not group["params"]]
        for number in empty:
            masters = [buffer.master for buffer in self._buffers if buffer.group == number]
            self._optimizer.param_groups[number]["params"] = masters
        try:
            yield
        finally:
            for number in empty:
                self._optimizer.param_groups[number]["params"] = []

    def state_dict(self) -> Any:
        with self._with_parameters():
            return self._optimizer.state_dict()

    def load_state_dict(self, state: Any) -> None:
        with self._with_parameters():
            handler = OptimizerHandler()
            handler.load(self._optimizer, state, handler.metadata(self._optimizer))

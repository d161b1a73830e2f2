"""Pickles values without their tensors, which are listed beside the pickle to be saved as such."""

import io
import pickle
from typing import Any

import torch
from torch import _weights_only_unpickler

from ckptd._backends.torch.tensors.dense import PLAIN_TYPES

_PROTOCOL = 2  # the one that torch's weights-only unpickler reads


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) not in PLAIN_TYPES or vars(value) or value.is_meta or value.is_nested:
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._numbers[id(value)]


def dump(values: Any) -> dict[str, Any]:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(values)
    return {"pickle": file.getvalue(), "tensors": pickler.tensors}


def load(pickled: dict[str, Any], allow_pickle: bool) -> list[Any]:
    """Without `allow_pickle`, torch's safe globals decide, as they do for `torch.load`."""
    base: Any = pickle.Unpickler if allow_pickle else _weights_only_unpickler.Unpickler
    members = {"persistent_load": lambda _, number: pickled["tensors"][number]}
    return list(type("Unpickler", (base,), members)(io.BytesIO(pickled["pickle"])).load())

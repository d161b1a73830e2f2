"""Finds memory that can be written through an alias, such as a NumPy view or a kept `p.data`."""

import weakref
from collections import Counter
from typing import Any

import torch

from ckptd._backends.torch.tensors.dense import PLAIN_TYPES

_use_count = torch._C._storage_Use_Count
# For each storage that cannot be resized, whether it is a private mapping of a file.
_is_from_file: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def _private_file_mappings() -> list[range]:
    try:
        with open("/proc/self/maps", "rb") as maps:
            lines = [line.split() for line in maps]
    except OSError:
        return []
    spans = (each[0].split(b"-") for each in lines if each[1] == b"rw-p" and each[4] != b"0")
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def _foreign(storages: list[torch.UntypedStorage]) -> set[torch.UntypedStorage]:
    """Memory that torch took from another library, or has lent to NumPy, cannot be resized.

    Nor can the weights that `from_pretrained` maps from a file, which nothing else writes.
    """
    fixed = [storage for storage in storages if not storage.resizable()]
    if new := [storage for storage in fixed if storage not in _is_from_file]:
        mappings = _private_file_mappings()
        for storage in new:
            address = storage.data_ptr()
            _is_from_file[storage] = any(address in mapping for mapping in mappings)
    return {storage for storage in fixed if not _is_from_file[storage]}


def aliased(storages: list[torch.UntypedStorage], tensors: list[Any]) -> set[torch.UntypedStorage]:
    """The storages that can be reached other than through these tensors."""
    plain = {id(tensor): tensor for tensor in tensors if type(tensor) in PLAIN_TYPES}
    known = Counter(map(torch.Tensor.untyped_storage, plain.values()))
    return _foreign(storages) | {
        storage
        for storage in storages
        if _use_count(storage._cdata) > known[storage] + 1  # the Python object holds one
        or (storage.is_shared() and storage.device.type == "cpu")
    }

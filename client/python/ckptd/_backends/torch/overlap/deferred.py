"""Which of a save's tensors may wait for the fence, and whether they changed before it."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ckptd._backends.torch.modules.module_walk import modules_of
from ckptd._backends.torch.optim.optimizers import innermost, zero_redundancy
from ckptd._backends.torch.overlap.aliases import aliased
from ckptd._backends.torch.overlap.samples import SMALLEST_BYTES, Samples
from ckptd._backends.torch.tensors.dense import PLAIN_TYPES
from ckptd._backends.torch.tensors.sharded import is_dtensor
from ckptd._state import names
from ckptd._state.arrays import HOST, Row, Table
from ckptd._state.trainable import Trainable

# An optimizer with one of these changes its parameters outside `step`: the schedule-free ones,
# sharpness-aware ones, and LOMO.
_OTHER_WRITERS = ("eval", "first_step", "fused_backward")
_EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
# Copying a tensor that is under both this size and this share of the state, such as a bias, costs
# less than watching it.
_SMALL_BYTES = 16 * 1024
_SMALL_SHARE = 2**15
_CHANGED = "was changed in place"

_version = operator.attrgetter("_version")
_address = torch.Tensor.data_ptr
_storage = torch.Tensor.untyped_storage
_data_ptr = torch.UntypedStorage.data_ptr


def _is_fenced(optimizer: Optimizer) -> bool:
    """Whether it changes its tensors only in a `step` that runs torch's hooks."""
    is_hooked = getattr(type(optimizer).step, "hooked", False)
    return is_hooked and not any(hasattr(optimizer, name) for name in _OTHER_WRITERS)


def _renormalised(objects: list[Any]) -> set[int]:
    """The weights that a forward pass changes."""
    roots = (value.model if isinstance(value, Trainable) else value for value in objects)
    return {
        id(parameter)
        for root in roots
        if isinstance(root, torch.nn.Module)
        for module in modules_of(root, _EMBEDDINGS)
        if module.max_norm is not None
        for parameter in module.parameters()
    }


def _stepped(objects: list[Any]) -> list[Any]:
    """The values that only an optimizer's step changes. A frozen parameter may be an average."""
    optimizers = [innermost(value) for value in objects if isinstance(value, Optimizer)]
    optimizers = list(filter(_is_fenced, optimizers))
    excluded = _renormalised(objects) if optimizers else set()
    values: list[Any] = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            values += [p for p in group["params"] if p.requires_grad and id(p) not in excluded]
        zero = zero_redundancy(optimizer)
        for state in (optimizer if zero is None else zero.optim).state.values():
            values += state.values() if isinstance(state, dict) else ()
    return values


def _by_address(values: list[Any]) -> tuple[dict[int, torch.Tensor], dict[int, torch.Tensor]]:
    """The plain tensors, and the DTensor of each that is a local one. Both have a version."""
    plain = [value for value in values if type(value) in PLAIN_TYPES]
    shards = [] if len(plain) == len(values) else list(filter(is_dtensor, values))
    outer = {id(s._local_tensor): s for s in shards if type(s._local_tensor) in PLAIN_TYPES}
    plain += [shard._local_tensor for shard in outer.values()]
    try:
        return dict(zip(map(_address, plain), plain, strict=True)), outer
    except RuntimeError:
        return {_address(t): t for t in plain if t.layout is torch.strided}, outer


def _storage_of(tensor: Any) -> torch.UntypedStorage | None:
    """None for a tensor that has no memory of its own, such as a sparse one."""
    tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    try:
        return _storage(tensor) if type(tensor) in PLAIN_TYPES else None
    except RuntimeError:
        return None


def _sample(rows: list[Row], tensors: list[torch.Tensor]) -> Iterator[tuple[list[Row], Samples]]:
    """For each device, its rows and their samples."""
    by_device = defaultdict(list)
    for row, tensor in zip(rows, tensors, strict=True):
        if row[5] == HOST or tensor.is_cuda:
            by_device[row[5]].append(row)
    for ordinal, group in by_device.items():
        device = torch.device("cpu") if ordinal == HOST else torch.device("cuda", ordinal)
        yield group, Samples(device, [row[3] for row in group], [row[4] for row in group])


def _reason(name: str, what: str) -> str:
    return (
        f"{names.show(name)} {what} between the save and its fence, so the checkpoint would have "
        "mixed two states; call fence() before the change, or save without overlap"
    )


class Deferred:
    """Rows are recognised by their memory, so a tensor may be in the state under any alias."""

    def __init__(self, table: Table, objects: list[Any], timeout_s: float) -> None:
        self._device_arrays = table.device_arrays
        self._timeout_s = timeout_s
        owned, outer = _by_address(_stepped(objects))
        smallest = max(SMALLEST_BYTES, min(table.size_bytes // _SMALL_SHARE, _SMALL_BYTES))
        chosen = {
            number: tensor
            for number, row in enumerate(table.rows)
            if len(row) > 2
            and row[4] >= smallest
            and type(row[3]) is int
            and (tensor := owned.get(row[3])) is not None
            and tensor.nbytes == row[4]
            and not tensor.is_inference()  # which has no version
        }
        # FSDP2 keeps aliases of its shards, and only reads through them.
        unsharded = [_storage(t) for t in chosen.values() if id(t) not in outer]
        in_save = [*table.host_arrays, *table.device_arrays, *owned.values()]
        if exposed := aliased(unsharded, in_save):
            chosen = {number: t for number, t in chosen.items() if _storage(t) not in exposed}
        # A tensor alone would let go of its memory at `tensor.data = ...`.
        self._storages = list(map(_storage, chosen.values()))
        self.mask = bytes(map(chosen.__contains__, range(len(table.rows))))
        rows = [table.rows[number] for number in chosen]
        self._names = [row[0] for row in rows]
        self._tensors = list(chosen.values())
        self._samples = list(_sample(rows, self._tensors))
        for row, tensor in zip(rows, chosen.values(), strict=True) if outer else ():
            if id(tensor) in outer:
                self._names.append(row[0])
                self._tensors.append(outer[id(tensor)])
        self._versions = list(map(_version, self._tensors))
        self._addresses = list(map(_data_ptr, self._storages))

    def first_change(self) -> str | None:
        for what, before, now in (
            (_CHANGED, self._versions, list(map(_version, self._tensors))),
            ("had its storage moved", self._addresses, list(map(_data_ptr, self._storages))),
        ):
            if now != before:
                return _reason(self._names[list(map(operator.ne, now, before)).index(True)], what)
        for rows, samples in self._samples:  # only now, since they read those addresses
            if (position := samples.first_change(self._timeout_s)) is not None:
                return _reason(rows[position][0], _CHANGED)
        return None

    @functools.cached_property
    def _identities(self) -> set[int]:
        return set(map(id, self._storages))

    def uses(self, owner: Any) -> bool:
        if isinstance(owner, torch.Tensor):
            return id(_storage_of(owner)) in self._identities
        return _data_ptr(owner) in self._addresses

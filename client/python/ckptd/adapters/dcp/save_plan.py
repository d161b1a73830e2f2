"""What one rank saves for each key of a DCP save plan.

DCP's planner gives a key that several ranks have to one of them, whatever their values are. Here
that holds only for tensors that are proven equal, and for shards. The other ranks then save an
empty part, so that every rank's structure is whole. All else is kept for each rank.
"""

import contextlib
import io
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType

from ckptd._backends.torch.tensors import fingerprinting, sharded, subclasses
from ckptd._session.process_group import Ranks
from ckptd._state import arrays, names, value_types
from ckptd._state.arrays import RefusalError
from ckptd._state.placeholders import Record
from ckptd._state.shards import BOX, Part, Region
from ckptd.adapters.dcp import _compat
from ckptd.errors import UnsavableError

_COMPARING = "compare their tensors"


@dataclass
class Serialized:
    """A value in a planner's own format."""

    data: bytes


Serialized.__module__ = "ckptd.adapters.dcp_leaves"  # the name that checkpoints hold


def _plain_value(planner: Any, item: WriteItem) -> Any:
    """The value that the planner would have pickled."""
    hooks = ("resolve_data", "transform_object")
    if all(getattr(type(planner), h, None) is getattr(DefaultSavePlanner, h) for h in hooks):
        return planner.lookup_object(item.index)
    data = planner.resolve_data(item).getvalue()
    try:
        return torch.load(io.BytesIO(data), weights_only=False)  # made just now, by this process
    except Exception:
        return Serialized(data)


def _identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, even empty ones."""
    storage = _compat.storage_id(tensor)
    return (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)


def _is_dense(tensor: torch.Tensor) -> bool:
    try:
        arrays.backend_for_tag("tensor").layout(tensor)
    except RefusalError:
        return False
    return True


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return value_types.for_value(tensor) is subclasses.WRAPPER


def _shareable(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors in it that one rank can write for all."""
    if _is_dense(tensor):
        return [tensor] if tensor.ndim and tensor.numel() else []
    inner = subclasses.inner_tensors(tensor).values() if _is_wrapper(tensor) else ()
    return [dense for each in inner for dense in _shareable(each)]


def _fingerprints(tensors: dict[str, torch.Tensor], timeout_s: float) -> dict[str, str]:
    dense = [(fqn, each) for fqn, tensor in tensors.items() for each in _shareable(tensor)]
    arrays.await_pinned([each for _, each in dense if each.is_cpu], timeout_s)
    numbers = fingerprinting.as_numbers([fingerprinting.fingerprint(t) for _, t in dense])
    texts = dict.fromkeys(tensors, "")
    for (fqn, each), number in zip(dense, numbers, strict=True):
        texts[fqn] += f"{each.dtype}{list(each.shape)}{number:x}"
    return texts


def _empty_part(like: torch.Tensor, shape: tuple[int, ...]) -> Part:
    """It has the order of axes of `like`, which `load` takes from any rank's structure."""
    nothing, attributes = (0,) * len(shape), arrays.backend_for_tag("tensor").attributes(like)
    empty = torch.empty(nothing, dtype=like.dtype, device="cpu")
    if attributes and "strides" in attributes:
        empty = empty.as_strided(nothing, like.stride())
    return Part(empty, Region(shape, BOX, nothing, nothing))


class Leaves:
    """`held` is this rank's local plan, and `plan` what is left of it for this rank to write.

    `planned` says that the plan was made together with the other ranks.
    """

    def __init__(
        self, planner: SavePlanner, held: SavePlan, plan: SavePlan, ranks: Ranks, planned: bool
    ) -> None:
        self.unequal: set[str] = set()  # the keys under which ranks hold different tensors
        self._planner = planner
        self._ranks = ranks
        self._deduplicated = ranks.size > 1 and planned
        self._assigned = {item.index for item in plan.items}
        self._items: dict[str, list[WriteItem]] = defaultdict(list)
        for item in {item.index: item for item in (*held.items, *plan.items)}.values():
            self._items[item.index.fqn].append(item)
        self._data: dict[str, list[Any]] = {}
        self._fingerprints: dict[str, str] = {}
        self._own_shards: set[str] = set()  # the keys of DTensors that cannot be joined
        self._ties: dict[Hashable, tuple[list[torch.Tensor], Part]] = {}

    def resolve(self, timeout_s: float) -> None:
        """Ask the planner for the data. It talks to no other rank."""
        replicated = {}
        for fqn, items in self._items.items():
            if items[0].tensor_data is None:
                self._data[fqn] = [_plain_value(self._planner, items[0])]
                continue
            with torch.no_grad():  # a DTensor then gives its local tensor, and not a view of it
                self._data[fqn] = [self._planner.resolve_data(item) for item in items]
            if items[0].type is not WriteItemType.SHARD:
                replicated[fqn] = self._data[fqn][0]
            elif (whole := self._of_subclass(fqn)) is not None and not _is_wrapper(whole):
                self._own_shards.add(fqn)
        if self._deduplicated and not getattr(self._planner, "dedup_save_to_lowest_rank", False):
            self._fingerprints = _fingerprints(replicated, timeout_s)

    def compare(self) -> None:
        """Every rank calls it. Each compares its tensors with those of the ranks that write."""
        own = self._fingerprints
        offered = {fqn: own[fqn] for fqn in own if self._items[fqn][0].index in self._assigned}
        chosen = self._ranks.gather(_COMPARING, offered or None).values()
        unequal = [fqn for each in chosen for fqn in each if own.get(fqn, each[fqn]) != each[fqn]]
        found = [unequal, sorted(self._own_shards)]
        for keys, own_shards in self._ranks.gather(
            _COMPARING, found if any(found) else None
        ).values():
            self.unequal.update(keys)
            self._own_shards.update(own_shards)

    def by_key(self) -> dict[str, Any]:
        return {fqn: self._leaf(fqn, items) for fqn, items in self._items.items()}

    def _dtensor(self, fqn: str) -> Any:
        live = getattr(self._planner, "state_dict", {}).get(fqn)
        return live if sharded.is_dtensor(live) and len(self._items[fqn]) == 1 else None

    def _of_subclass(self, fqn: str) -> Any:
        """The DTensor of the planner's data, if that is of a tensor subclass."""
        local, live = self._data[fqn][0], self._dtensor(fqn)
        if live is None or value_types.for_value(local) is None:
            return None
        return sharded.placed_like(live, local)

    def _leaf(self, fqn: str, items: list[WriteItem]) -> Any:
        item, value = items[0], self._data[fqn][0]
        if item.tensor_data is None or fqn in self.unequal:
            return value
        if item.type is not WriteItemType.SHARD:
            is_assigned = item.index in self._assigned
            return self._replica(value, is_assigned) if self._deduplicated else value
        if fqn in self._own_shards and (live := self._dtensor(fqn)) is not None:
            return subclasses.OwnShard(sharded.placed_like(live, value))
        if (whole := self._of_subclass(fqn)) is not None:
            return whole
        shape = tuple(item.tensor_data.size)
        if value.shape == shape and not (self._ranks.size > 1 and shape and value.numel()):
            return value
        return self._shards(fqn, shape)

    def _replica(self, tensor: torch.Tensor, is_assigned: bool) -> Any:
        if not _shareable(tensor):
            return tensor
        if _is_dense(tensor):
            shape = tuple(tensor.shape)
            return self._part(shape, [(tensor, (0,) * len(shape), is_assigned)], ())
        kind = subclasses.WRAPPER
        parts = kind.encode(tensor)
        parts["tensors"] = {n: self._replica(t, is_assigned) for n, t in parts["tensors"].items()}
        return Record(parts, names.of_type(tensor), kind.tag)  # stored as the wrapper would be

    def _shards(self, fqn: str, shape: tuple[int, ...]) -> Part:
        boxes = []
        for item, tensor in zip(self._items[fqn], self._data[fqn], strict=True):
            assert item.tensor_data is not None
            if (kind := value_types.for_value(tensor)) is subclasses.SUBCLASS:
                tensor = subclasses.plain_data(tensor)
            elif kind is not None:
                raise UnsavableError(
                    f"cannot save '{fqn}': its shards are not dense tensors, and such shards can "
                    "be saved only as the local tensors of a DTensor"
                )
            offset = tuple(item.tensor_data.chunk.offsets)
            boxes.append((tensor, offset, item.index in self._assigned))
        holders: tuple[int, ...] = ()
        if not self._deduplicated and (live := self._dtensor(fqn)) is not None:
            with contextlib.suppress(RefusalError):  # then each replica is written
                holders = part.holders if (part := sharded.part_of(live)) else ()
        return self._part(shape, boxes, holders)

    def _part(
        self,
        shape: tuple[int, ...],
        boxes: list[tuple[torch.Tensor, tuple[int, ...], bool]],
        holders: tuple[int, ...],
    ) -> Part:
        """A box is a tensor, its offset, and whether this rank writes it.

        Tied names are written by the rank that has the first.
        """
        key = (shape, *((_identity(tensor), offset) for tensor, offset, _ in boxes))
        if key not in self._ties:
            parts = [
                Part.box(tensor, shape, offset, holders)
                for tensor, offset, is_assigned in boxes
                if is_assigned and tensor.numel()
            ]
            part = Part.joined(parts) if parts else _empty_part(boxes[0][0], shape)
            self._ties[key] = ([tensor for tensor, _, _ in boxes], part)
        return self._ties[key][1]

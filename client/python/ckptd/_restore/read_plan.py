"""Decides which memory each stored entry is read into, and reads it."""

import itertools
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ckptd import _native
from ckptd._state.arrays import HOST, TIMEOUT_S, Backend, Layout, Table, await_pinned
from ckptd._state.shards import RANGE, Region
from ckptd._state.tree import Array, Entry, SharedView

# Arrays that cannot be read into directly are filled from temporaries of about this size.
BATCH_BYTES = 32 * 2**20

_Span: TypeAlias = tuple[int, int, int]  # device, start, end


@dataclass(slots=True, eq=False)
class Target:
    """Where one array node goes."""

    node: Array
    path: str
    backend: Backend
    live: Any  # the value in its place, if any
    device: Any  # for a new array
    array: Any = None  # the live value's, or set by `ReadPlan.allocate`
    layout: Layout | None = None  # of the live array, if that is read into
    required: bool = False  # whether only the live array will do
    region: Region | None = None  # of the entry, if the live array is only a part of it
    joins_live: bool = True  # whether a live array that was saved tied to it may serve as its own

    def value(self) -> Any:
        """The result, once all is read."""
        if self.layout is not None:
            value = self.live
        else:
            value = self.array if self.live is None else self.backend.convert(self.array, self.live)
        if "python" in self.node.attributes:
            self.backend.set_own_attributes(value, self.node.attributes["python"])
        return value


def _span(layout: Layout) -> _Span:
    _, _, address, size_bytes, device, view = layout
    return (device, address, address + size_bytes) if view is None else (device, view[0], view[1])


def _overlaps(spans: list[_Span], span: _Span) -> bool:
    """`spans` are sorted and disjoint."""
    device, start, end = span
    at = bisect_left(spans, (device, end, 0))
    return at > 0 and spans[at - 1][0] == device and spans[at - 1][2] > start


def _extend(spans: list[_Span], span: _Span) -> bool:
    """Add a span that starts at or after all others. False if it had to be merged."""
    if spans and (last := spans[-1])[0] == span[0] and span[1] < last[2]:
        spans[-1] = (last[0], last[1], max(last[2], span[2]))
        return False
    spans.append(span)
    return True


def _blocks(shape: tuple[int, ...], most: int) -> Iterator[tuple[tuple[Any, ...], tuple[int, ...]]]:
    """The index and shape of consecutive blocks, each of at most so many elements."""
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= most)
    inner = shape[axis + 1 :]
    step = most // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            rows = min(step, shape[axis] - start)
            yield (*outer, slice(start, start + rows)), (rows, *inner)


class ReadPlan:
    """The reads of one attempt at one checkpoint."""

    def __init__(self) -> None:
        self.targets: list[Target] = []
        self._blobs: list[tuple[str, bytearray]] = []
        self._direct: set[Target] = set()
        self._indirect: list[Target] = []

    def add_blob(self, entry: Entry) -> bytearray:
        self._blobs.append((entry.name, bytearray(entry.size_bytes)))
        return self._blobs[-1][1]

    def _by_address(self, required: bool) -> list[tuple[_Span, Layout, Target]]:
        found = [
            (_span(layout), layout, t)
            for t in self.targets
            if t.required is required and (layout := t.layout) is not None and layout.size_bytes
        ]
        return sorted(found, key=lambda item: item[0][0] << 64 | item[0][1])

    def assign_memory(self) -> list[tuple[Target, Target]]:
        """Settle who writes where. Returns the pairs that are tied live but were saved apart."""
        owners: dict[Layout, Target] = {}
        taken: list[_Span] = []
        clashes = []
        for span, layout, target in self._by_address(required=True):
            owner = owners.setdefault(layout, target)
            if owner is target:
                self._route(target, _extend(taken, span) and layout.view is None)
            elif owner.node.entry.source != target.node.entry.source:
                clashes.append((target, owner))
        borrowed: list[_Span] = []
        for span, layout, target in self._by_address(required=False):
            first = owners.get(layout)
            if first is not None and first.node.entry.source == target.node.entry.source:
                continue
            if _overlaps(taken, span) or _overlaps(borrowed, span):
                target.array = target.layout = None
            else:
                borrowed.append(span)
                owners[layout] = target
                self._route(target, layout.view is None)
        if clashes:
            dropped = {target for target, _ in clashes}
            self.targets = [target for target in self.targets if target not in dropped]
        return clashes

    def _route(self, target: Target, direct: bool) -> None:
        if direct:
            self._direct.add(target)
        else:
            self._indirect.append(target)

    def allocate(self) -> Table:
        """Make the arrays that have no live counterpart. Returns all that is read directly."""
        table = Table()
        tied = {t.node.entry.alias_of for t in self.targets}
        live = {
            self._identity(t): t.array
            for t in self.targets
            if t.layout is not None and t.region is None and t.node.entry.source in tied
        }
        made = self._overlapping_arrays()
        decorated: dict[tuple[int, str], Any] = {}
        for target in self.targets:
            entry, attributes = target.node.entry, target.node.attributes
            if target.layout is not None:
                if target in self._direct:
                    table.add(
                        entry.name, target.backend, target.array, target.layout, target.region
                    )
            elif entry.source not in tied and "view" not in attributes:
                array = self._new_array(target, table)
                target.array = target.backend.decorate(array, attributes) if attributes else array
            else:
                identity = self._identity(target)
                array = live.get(identity) if target.joins_live else None
                if array is None and (array := made.get(identity)) is None:
                    array = made[identity] = self._new_array(target, table)
                if (key := (id(array), repr(attributes))) not in decorated:
                    decorated[key] = target.backend.decorate(array, attributes)
                target.array = decorated[key]
        for name, data in self._blobs:
            table.add_opaque(name, data)
        return table

    @staticmethod
    def _identity(target: Target) -> tuple[Any, ...]:
        """Targets with the same one can share an array."""
        element = target.node.attributes.get("dtype")
        return (target.node.entry.source, target.backend, repr(element))

    def _overlapping_arrays(self) -> dict[tuple[Any, ...], Any]:
        """The new arrays that share memory as the saved ones did, by their identity."""
        groups: dict[tuple[int, Backend], dict[tuple[Any, ...], Target]] = defaultdict(dict)
        for target in self.targets:
            view = target.node.attributes.get("view")
            if target.layout is None and isinstance(view, SharedView):
                groups[view.group, target.backend].setdefault(self._identity(target), target)
        made = {}
        for (_, backend), members in groups.items():
            if len(targets := list(members.values())) > 1:
                views = [
                    (t.node.entry.dtype, t.node.entry.shape, t.node.attributes) for t in targets
                ]
                arrays = backend.allocate_views(views, targets[0].device)
                for target, array in zip(targets, arrays, strict=True):
                    made[self._identity(target)] = array
                    self._indirect.append(replace(target, array=array))
        return made

    def _new_array(self, target: Target, table: Table) -> Any:
        backend, entry = target.backend, target.node.entry
        array = backend.allocate(entry.dtype, entry.shape, target.node.attributes, target.device)
        layout = backend.layout(array)
        if layout.view is None:
            table.add(entry.name, backend, array, layout)
        else:
            self._indirect.append(replace(target, array=array))
        return array

    def read(self, reader: _native.Reader, table: Table, timeout_s: float = TIMEOUT_S) -> None:
        """Fill what `allocate` returned, and then the arrays that need a temporary."""
        written, on_host = defaultdict(list), []
        for target in self.targets:
            if target.layout is not None:
                written[target.backend].append(target.array)
                if target.layout.device == HOST and target.layout.size_bytes:
                    on_host.append(target.array)
        await_pinned(on_host + [target.array for target in self._indirect], timeout_s)
        for backend, arrays in written.items():
            backend.mark_written(arrays)
        reader.read(table.rows)
        batch: list[Target] = []
        batch_bytes = 0
        for target in self._indirect:
            if target.region is None and target.node.entry.size_bytes > BATCH_BYTES:
                self._read_in_blocks(reader, target)
                continue
            batch.append(target)
            batch_bytes += target.node.entry.size_bytes
            if batch_bytes >= BATCH_BYTES:
                self._read_batch(reader, batch)
                batch, batch_bytes = [], 0
        if batch:
            self._read_batch(reader, batch)

    @staticmethod
    def _read_batch(reader: _native.Reader, targets: list[Target]) -> None:
        table = Table()
        for target in targets:
            backend, entry = target.backend, target.node.entry
            shape = entry.shape if target.region is None else tuple(target.array.shape)
            temporary = backend.allocate(entry.dtype, shape, {}, "cpu")
            table.add(entry.name, backend, temporary, backend.layout(temporary), target.region)
        reader.read(table.rows)
        for target, temporary in zip(targets, table.host_arrays, strict=True):
            target.backend.assign(target.array, (), temporary)

    @staticmethod
    def _read_in_blocks(reader: _native.Reader, target: Target) -> None:
        backend, (name, _, dtype, shape, size_bytes) = target.backend, target.node.entry
        item_bytes, start = size_bytes // math.prod(shape), 0
        most = BATCH_BYTES // item_bytes
        buffer = backend.allocate(dtype, (most,), {}, "cpu")
        address = backend.layout(buffer).address
        for index, block_shape in _blocks(shape, most):
            count = math.prod(block_shape)
            row = (name, dtype, shape, address, count * item_bytes, HOST, 0)
            reader.read([(*row, RANGE, (start,), (count,))])
            backend.assign(target.array, index, buffer[:count].reshape(block_shape))
            start += count

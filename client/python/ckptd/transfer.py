"""Decides which memory each stored entry is read into, and reads it."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from ckptd import _native, arrays
from ckptd.arrays import Backend, Layout, Table
from ckptd.nodes import Array, Entry

# Live arrays that cannot be read into directly are filled from temporaries of about this size.
_BATCH_BYTES = 64 * 2**20


@dataclass(slots=True, eq=False)
class Target:
    """Where one array node goes. `array` is the live one, or is set by `Transfer.read`."""

    node: Array
    path: str
    device: Any  # for a new array
    array: Any = None
    layout: Layout | None = None  # of the live array
    required: bool = False  # whether only the live array will do


class _Ranges:
    """Disjoint address ranges. Adding them in rising order is cheap."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int, int]] = []

    def claim(self, layout: Layout) -> bool:
        """False if the array's memory overlaps a range that was claimed before."""
        device, start, end = layout.device, layout.address, layout.address + layout.size_bytes
        at = bisect_left(self._ranges, (device, start, end))
        for other_device, other_start, other_end in self._ranges[max(at - 1, 0) : at + 1]:
            if other_device == device and other_start < end and start < other_end:
                return False
        self._ranges.insert(at, (device, start, end))
        return True


def _backend(target: Target) -> Backend:
    return arrays.backend_for_tag(target.node.tag)


class Transfer:
    """The reads of one attempt at one checkpoint."""

    def __init__(self) -> None:
        self.targets: list[Target] = []
        self._blobs: list[tuple[str, bytearray]] = []
        self._direct: list[tuple[Target, Layout]] = []
        self._indirect: list[Target] = []

    def add_blob(self, entry: Entry) -> bytearray:
        self._blobs.append((entry.name, bytearray(entry.size_bytes)))
        return self._blobs[-1][1]

    def assign_memory(self) -> list[tuple[Target, Target]]:
        """Settle who writes where. Returns the pairs that are tied live but were saved apart."""
        live = [(t, t.layout) for t in self.targets if t.layout and t.layout.size_bytes]
        live.sort(key=lambda pair: (not pair[0].required, pair[1].device, pair[1].address))
        owners: dict[Layout, Target] = {}
        ranges, clashes = _Ranges(), []
        for target, layout in live:
            owner = owners.get(layout)
            if owner is not None and owner.node.entry.source == target.node.entry.source:
                continue
            if owner is not None and target.required:
                clashes.append((target, owner))
                self.targets.remove(target)
                continue
            if owner is None and layout.view is None and ranges.claim(layout):
                self._direct.append((target, layout))
            elif target.required:
                self._indirect.append(target)
            else:
                target.array = target.layout = None
                continue
            owners[layout] = target
        return clashes

    def allocate(self) -> Table:
        """Make the arrays that have no live counterpart. Returns all that is read directly."""
        table = Table()
        by_source = {t.node.entry.source: t.array for t in self.targets if t.layout is not None}
        decorated: dict[tuple[str, str], Any] = {}
        for target in self.targets:
            if target.layout is not None:
                continue
            source, attributes = target.node.entry.source, target.node.attributes
            if source not in by_source:
                by_source[source] = self._new_array(target, target.device, table)
            target.array = by_source[source]
            if attributes != (_backend(target).attributes(target.array) or {}):
                key = (source, repr(attributes))
                if key not in decorated:
                    decorated[key] = _backend(target).decorate(target.array, attributes)
                target.array = decorated[key]
        for target, layout in self._direct:
            table.add(target.node.entry.name, _backend(target), target.array, layout)
        for name, data in self._blobs:
            table.add_opaque(name, data)
        return table

    def read(self, reader: _native.Reader, table: Table) -> None:
        """Fill what `allocate` returned, and then the live arrays that need a temporary."""
        for target, _ in self._direct:
            _backend(target).mark_written(target.array)
        reader.read(table.rows)
        waiting = self._indirect[::-1]
        while waiting:
            batch, pairs = Table(), []
            while waiting and batch.size_bytes < _BATCH_BYTES:
                target = waiting.pop()
                pairs.append((target, self._new_array(target, "cpu", batch)))
            reader.read(batch.rows)
            for target, temporary in pairs:
                _backend(target).assign(target.array, temporary)

    @staticmethod
    def _new_array(target: Target, device: Any, table: Table) -> Any:
        backend, entry = _backend(target), target.node.entry
        array = backend.allocate(entry.dtype, entry.shape, device)
        table.add(entry.name, backend, array, backend.layout(array))
        return array

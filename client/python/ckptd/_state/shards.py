"""Arrays that are one rank's part of a tensor, or that several ranks hold alike."""

import hashlib
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

# The library's ckptd_part.
WHOLE, BOX, RANGE = range(3)
_GROUP_NUMBERS = 10**15

# This rank's number among the holders of the same values, their count, and their group's number.
Replica: TypeAlias = tuple[int, int, int]
NO_REPLICA: Replica = (0, 0, 0)


class Region(NamedTuple):
    """Some of the elements of a tensor of `shape`."""

    shape: tuple[int, ...]
    kind: int
    offset: tuple[int, ...]
    extent: tuple[int, ...]

    @property
    def is_all(self) -> bool:
        return math.prod(self.extent) == math.prod(self.shape)


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    """A leaf of a handler's state: a torch tensor, and what it is of a larger one.

    It is saved as that part, and restored in place from however the tensor was saved. `holders`
    are the global ranks with these very values. Empty parts have no memory by which to tell a
    tie, so they are tied if they are one object or have the same `identity`. A rank that holds
    several parts of one tensor has the further ones in `more`.
    """

    array: Any
    region: Region | None  # None for the whole tensor
    holders: tuple[int, ...] = ()
    identity: Hashable = None
    more: tuple["Part", ...] = ()

    @classmethod
    def whole(cls, array: Any, holders: Iterable[int]) -> "Part":
        return cls(array, None, tuple(holders))

    @classmethod
    def box(
        cls, array: Any, shape: Sequence[int], offset: Sequence[int], holders: Iterable[int] = ()
    ) -> "Part":
        region = Region(tuple(shape), BOX, tuple(offset), tuple(array.shape))
        return cls(array, region, tuple(holders))

    @classmethod
    def range(
        cls, array: Any, shape: Sequence[int], start: int, holders: Iterable[int] = ()
    ) -> "Part":
        """Consecutive elements of the flattened tensor."""
        region = Region(tuple(shape), RANGE, (start,), (math.prod(array.shape),))
        return cls(array, region, tuple(holders))

    @classmethod
    def joined(cls, parts: Sequence["Part"]) -> "Part":
        """One leaf for all that this rank holds of a tensor."""
        return replace(parts[0], more=tuple(parts[1:]))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole tensor."""
        return tuple(self.array.shape) if self.region is None else self.region.shape


class Writers:
    """The global ranks that save one run together, as the one called `own` sees them."""

    def __init__(self, ranks: Iterable[int] = (0,), own: int = 0) -> None:
        self._ranks = {rank: place for place, rank in enumerate(ranks)}
        self._own = own
        self._replicas: dict[tuple[int, ...], Replica] = {}

    @property
    def several(self) -> bool:
        return len(self._ranks) > 1

    def replica(self, holders: tuple[int, ...]) -> Replica:
        """Holders that do not write this run are not counted."""
        if holders not in self._replicas:
            self._replicas[holders] = self._number(sorted(self._ranks.keys() & holders))
        return self._replicas[holders]

    def writer_of(self, holders: tuple[int, ...]) -> int:
        """The place, among the ranks of the run, of the one that writes these holders' replicas."""
        return self._ranks[min(self._ranks.keys() & holders)]

    def _number(self, group: list[int]) -> Replica:
        if len(group) < 2 or self._own not in group:
            return NO_REPLICA
        digest = hashlib.blake2b(repr(group).encode(), digest_size=8).digest()
        return group.index(self._own), len(group), int.from_bytes(digest, "big") % _GROUP_NUMBERS

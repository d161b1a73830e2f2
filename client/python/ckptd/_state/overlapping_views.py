"""Finds the saved tensors that share memory without being the same, as a buffer and its views do.

Each is stored as its own values. A record of where each lay lets a load share their memory again.
"""

import operator
from collections.abc import Hashable, Mapping
from typing import Any

from ckptd._state.arrays import Layout

_ALIGNMENT_BYTES = 16  # of the largest element

_place = operator.itemgetter(4, 2)  # a Layout's device and address


def groups(names: Mapping[Hashable, str]) -> list[list[tuple[str, int, Any]]]:
    """Each member's name, offset in bytes and strides. `names` may have other keys than layouts."""
    found: list[list[Layout]] = []
    device, end = None, 0
    for layout in sorted((key for key in names if type(key) is Layout), key=_place):
        _, _, start, size_bytes, on_device, view = layout
        if view is not None:
            if view.strides is None:
                continue
            size_bytes = view.end - start
        if start < end and on_device == device:
            found[-1].append(layout)
            end = max(end, start + size_bytes)
        else:
            found.append([layout])
            device, end = on_device, start + size_bytes
    return [_members(group, names) for group in found if len(group) > 1]


def _members(group: list[Layout], names: Mapping[Hashable, str]) -> list[tuple[str, int, Any]]:
    base = group[0].address - group[0].address % _ALIGNMENT_BYTES
    return [(names[each], each.address - base, each.view and each.view.strides) for each in group]

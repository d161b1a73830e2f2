"""What every load and restore does with a reader: parse its tree, and fall back after damage."""

from collections.abc import Callable
from typing import Any, TypeVar

from ckptd import _native
from ckptd._restore import stock_values
from ckptd._restore.builder import Builder
from ckptd._state import names, tree
from ckptd._state.arrays import OPAQUE, Table
from ckptd.errors import DamagedError, Error

_T = TypeVar("_T")


def read_tree(reader: _native.Reader, builder: Builder, wanted: Any = None) -> tree.Node:
    """The state's structure. `builder` makes those keys of dicts that are not text or numbers.

    `wanted` may have the top-level keys that matter, so that no other stock file need be read.
    """
    if stock_values.is_stock(reader):
        return stock_values.read_tree(reader, wanted, builder.allow_pickle)
    entries = {fields[0]: tuple.__new__(tree.Entry, fields) for fields in reader.entries()}
    structure = entries.get(names.STRUCTURE)
    if structure is None:
        return tree.from_names(entries)
    where = reader.info()[0]
    if structure.dtype != OPAQUE:
        raise DamagedError(f"{where}: {names.STRUCTURE!r} is not an opaque entry")
    data, table = bytearray(structure.size_bytes), Table()
    table.add_opaque(structure.name, data)
    reader.read(table.rows)
    return tree.parse(data, entries, where, builder.inline_value)


def with_fall_back(reader: _native.Reader, attempt: Callable[[], _T]) -> _T:
    """Repeat `attempt` for as long as the library offers another checkpoint after a failure."""
    while True:
        try:
            return attempt()
        except Error as error:
            failure = error.with_traceback(None)  # its frames hold the attempt's tensors
        if not reader.fall_back():
            raise failure

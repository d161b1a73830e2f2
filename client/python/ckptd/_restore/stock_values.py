"""The values in a checkpoint of stock files: a lone file's own, or a capture's by key."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptd import _native, _plugins
from ckptd._state import arrays, names, tree
from ckptd._state.arrays import OPAQUE, Table
from ckptd._state.placeholders import Placeholder
from ckptd._state.stock_file import PICKLE_MEMBER, SAFETENSORS
from ckptd._state.tree import Entry
from ckptd.errors import UnsupportedError, warn

_PACKS = 0  # the library's ckptd_kind


def is_stock(reader: _native.Reader) -> bool:
    return reader.kind() != _PACKS


@dataclass
class _File:
    format: int
    path: str
    key: str
    entries: dict[str, Entry] = field(default_factory=dict)  # by their names in the file
    stored: list[Entry] = field(default_factory=list)  # those that are no alias and no view


def _files(reader: _native.Reader) -> Iterator[_File]:
    files: dict[str, _File] = {}
    for fields, (kind, path, key, view_of) in zip(reader.entries(), reader.places(), strict=True):
        if path is not None and key is not None:
            file = files.get(path) or files.setdefault(path, _File(kind, path, key))
            entry = Entry(*fields)
            file.entries[entry.name.removeprefix(f"{key}/") if key else entry.name] = entry
            if entry.alias_of is None and view_of is None:
                file.stored.append(entry)
    return iter(files.values())


def _read_stored(reader: _native.Reader, file: _File, device: Any) -> dict[str, Any]:
    backend, table = arrays.backend_for_tag("tensor"), Table()
    values: dict[str, Any] = {}
    for entry in file.stored:
        if entry.dtype == OPAQUE:
            table.add_opaque(entry.name, values.setdefault(entry.name, bytearray(entry.size_bytes)))
        else:
            array = values[entry.name] = backend.allocate(entry.dtype, entry.shape, {}, device)
            table.add(entry.name, backend, array, backend.layout(array))
    reader.read(table.rows)
    return values


def _value(reader: _native.Reader, file: _File, device: Any, allow_pickle: bool) -> Any:
    if file.format == SAFETENSORS:
        values = _read_stored(reader, file, device)
        return {name: values[entry.source] for name, entry in file.entries.items()}
    where = reader.info()[0] + (f"/{file.path}" if file.key else "")
    if not arrays.is_installed("torch"):
        raise UnsupportedError(f"loading {where} needs torch, which is not installed")
    values = _read_stored(reader, file, device)
    storages = [values[entry.name] for entry in file.stored if entry.dtype != OPAQUE]
    pickled = bytes(values[file.entries[PICKLE_MEMBER].name])
    try:
        return _plugins.TORCH_ZIP.load("torch").join(
            pickled, {str(number): each for number, each in enumerate(storages)}, allow_pickle
        )
    except pickle.UnpicklingError as error:
        raise UnsupportedError(
            f"{where} holds more than tensors and plain values, and only running its code could "
            f"load it; pass allow_pickle=True if you trust it. torch says: {error}"
        ) from error


def _merged(first: Any, second: Any) -> Any:
    """Files share the levels of their keys, and a model's shards all of it."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return [first, second]
    for key, value in second.items():
        first[key] = _merged(first[key], value) if key in first else value
    return first


def _gather(reader: _native.Reader, wanted: Any, get: Callable[[_File], Any]) -> Any:
    root: Any = {}
    for file in _files(reader):
        if not file.key:
            return get(file)
        levels = file.key.split("/")
        value = get(file) if wanted is None or levels[0] in wanted else None
        for level in reversed(levels):
            value = {level: value}
        root = _merged(root, value)
    return root


def load(reader: _native.Reader, wanted: Any, device: Any, allow_pickle: bool) -> Any:
    """If `wanted` is not None, the files below any other top-level key are None, and not read."""

    def get(file: _File) -> Any:
        try:
            return _value(reader, file, device, allow_pickle)
        except UnsupportedError as error:
            if wanted is not None or not file.key:
                raise
            warn(f"{names.show(file.key)} is left out: {str(error).partition('. torch says')[0]}")
            return Placeholder(file.path)

    return _gather(reader, wanted, get)


def as_tree(value: Any) -> tree.Node:
    """Its plain containers become nodes, and all else stays as it is."""
    if isinstance(value, tree.Array):
        return value
    if type(value) in (list, tuple):
        return tree.Sequence(type(value), [as_tree(item) for item in value])
    if type(value) not in (dict, OrderedDict):
        return tree.Value(value)
    metadata = getattr(value, "_metadata", None)
    return tree.Mapping(
        type(value),
        list(value),
        [as_tree(item) for item in value.values()],
        None if metadata is None else as_tree(metadata),
    )


def _with_entries(value: Any, path: str, file: _File) -> Any:
    """Puts in the place of each tensor that the index names a node that reads it."""
    if type(value) in (dict, OrderedDict):
        for position, key in enumerate(value):
            inner_path = names.join(path, names.component(key, position))
            value[key] = _with_entries(value[key], inner_path, file)
    elif type(value) in (list, tuple):
        items = enumerate(value)
        return type(value)(_with_entries(item, names.join(path, i), file) for i, item in items)
    elif (entry := file.entries.get(path or names.ROOT)) is not None:
        return tree.Array("tensor", entry, arrays.backend_for_tag("tensor").attributes(value) or {})
    return value


def read_tree(reader: _native.Reader, wanted: Any, allow_pickle: bool) -> tree.Node:
    """For a restore in place. A zip is read once for its structure, and again for its tensors."""

    def get(file: _File) -> Any:
        if file.format == SAFETENSORS:
            return {name: tree.Array("tensor", entry, {}) for name, entry in file.entries.items()}
        return _with_entries(_value(reader, file, "cpu", allow_pickle), "", file)

    return as_tree(_gather(reader, wanted, get))

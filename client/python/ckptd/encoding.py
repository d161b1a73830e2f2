"""Turns a state into named tensors and a structure. docs/state.md specifies the result."""

import base64
import json
import math
import struct
from collections.abc import Callable
from typing import Any

from ckptd import arrays, names, nodes, objects
from ckptd.arrays import Backend, Layout, RefusalError, Table
from ckptd.errors import UnsavableError

_LARGEST_JSON_INTEGER = 2**53 - 1
_LARGEST_INLINE_BYTES = 1024
_WHAT_CAN_BE_SAVED = (
    "tensors, None, bool, int, float, str, bytes, dicts, lists, tuples, and objects with "
    "state_dict and load_state_dict"
)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")


def _str(value: str) -> Any:
    if names.is_unicode(value):
        return value
    return ("str", _base64(value.encode("utf-8", "surrogatepass")))


_SCALARS: dict[type, Callable[[Any], Any]] = {
    type(None): lambda value: value,
    bool: lambda value: value,
    int: lambda value: value if abs(value) <= _LARGEST_JSON_INTEGER else ("int", f"{value:x}"),
    float: lambda value: (
        value if math.isfinite(value) else ("float", struct.pack(">d", value).hex())
    ),
    str: _str,
    bytes: lambda value: ("bytes", _base64(value)),
}
_SEQUENCE_TAGS = {kind: tag for tag, kind in nodes.SEQUENCE_TYPES.items()}
_MAPPING_TAGS = {kind: tag for tag, kind in nodes.MAPPING_TYPES.items()}


def _refuse(path: str, reason: object) -> UnsavableError:
    return UnsavableError(f"cannot save {names.show(path)}: {reason}")


def _key(key: Any, path: str, depth: int = 0) -> Any:
    if (scalar := _SCALARS.get(type(key))) is not None:
        return scalar(key)
    if type(key) is tuple and depth < nodes.MAX_DEPTH:
        return ("tuple", [_key(item, path, depth + 1) for item in key])
    raise _refuse(
        path,
        f"it has a key of type {names.of_type(key)}; keys can be None, bool, int, float, str, "
        "bytes and tuples of those",
    )


class Encoder:
    """One pass over a state. `table` ends with the structure's entry."""

    def __init__(self, state: Any) -> None:
        self.table = Table()
        self.objects: list[tuple[objects.Handler, Any]] = []
        self._first_names: dict[Layout, str] = {}
        self._ancestors: set[int] = set()
        self._backends: dict[type, Backend] = {}
        if type(state) in _SCALARS or arrays.backend_for(state) is not None:
            raise _refuse("", f"it is a bare {names.of_type(state)}; put it in a dict")
        document = {"version": nodes.VERSION, "root": self._node(state, "")}
        text = json.dumps(document, separators=(",", ":"), check_circular=False, allow_nan=False)
        self.table.add_opaque(names.STRUCTURE, text.encode("ascii"))

    def _node(self, value: Any, path: str) -> Any:
        kind = type(value)
        if (backend := self._backends.get(kind)) is not None:
            return self._array(backend, value, path)
        if kind is bytes and len(value) > _LARGEST_INLINE_BYTES:
            name = path or names.ROOT
            self.table.add_opaque(name, value)
            return ("blob", name)
        if (scalar := _SCALARS.get(kind)) is not None:
            return scalar(value)
        if (backend := arrays.backend_for(value)) is not None:
            self._backends[kind] = backend
            return self._array(backend, value, path)
        if id(value) in self._ancestors:
            raise _refuse(path, "it contains itself")
        if len(self._ancestors) >= nodes.MAX_DEPTH:
            raise _refuse(path, f"it is nested more than {nodes.MAX_DEPTH} levels deep")
        self._ancestors.add(id(value))
        node = self._branch(value, path)
        self._ancestors.remove(id(value))
        return node

    def _branch(self, value: Any, path: str) -> Any:
        if (tag := _MAPPING_TAGS.get(type(value))) is not None:
            return self._mapping(tag, value, path)
        if (tag := _SEQUENCE_TAGS.get(type(value))) is not None:
            return (tag, [self._node(item, names.join(path, i)) for i, item in enumerate(value)])
        if (handler := objects.handler_for(value)) is not None:
            self.objects.append((handler, value))
            state = self._node(handler.state(value), path)
            return ("object", names.of_type(value), state, handler.facts(value))
        raise _refuse(
            path,
            f"its type {names.of_type(value)} is not supported; convert it or leave it out. "
            f"A state can hold {_WHAT_CAN_BE_SAVED}",
        )

    def _mapping(self, tag: str, value: dict[Any, Any], path: str) -> Any:
        keys, items = [], []
        for position, (key, item) in enumerate(value.items()):
            keys.append(_key(key, path))
            items.append(self._node(item, names.join(path, names.component(key, position))))
        metadata = getattr(value, "_metadata", None)
        if metadata is None:
            return (tag, keys, items)
        return (tag, keys, items, self._node(metadata, names.join(path, "%metadata")))

    def _array(self, backend: Backend, array: Any, path: str) -> Any:
        try:
            layout = backend.layout(array)
        except RefusalError as refusal:
            raise _refuse(path, refusal) from None
        path = path or names.ROOT
        first_name = self._first_names.setdefault(layout, path) if layout.size_bytes else path
        if first_name != path:
            self.table.rows.append((path, first_name))
        elif layout.view is None:
            self.table.add(path, backend, array, layout)
        else:
            # Were the original freed, a later tensor could take its address and pass for a tie.
            self.table.keep(array, layout)
            dense = backend.dense(array)
            self.table.add(path, backend, dense, backend.layout(dense))
        attributes = backend.attributes(array)
        return (backend.tag, path) if attributes is None else (backend.tag, path, attributes)

"""Turns a state into named tensors and a structure, as docs/internals/state.md specifies."""

import base64
import contextlib
import functools
import json
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from ckptd import _plugins
from ckptd._state import (
    arrays,
    handlers,
    model_info,
    names,
    overlapping_views,
    tree,
    value_types,
)
from ckptd._state.arrays import HOST, Backend, Layout, RefusalError, Table
from ckptd._state.class_lookup import ClassLookup
from ckptd._state.handlers import StatefulObject
from ckptd._state.placeholders import Placeholder, Record
from ckptd._state.shards import RANGE, Part, Region, Writers
from ckptd._state.value_types import Kind, user
from ckptd.errors import Error, UnsavableError

_LARGEST_JSON_INTEGER = 2**53 - 1
_LARGEST_INLINE_BYTES = 1024
_ON_CUDA = {"cuda": True}
_REMEDIES = (
    "convert it or leave it out, give it state_dict and load_state_dict, call "
    "ckptd.register(cls, encode, decode), or pass allow_pickle=True"
)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")


def _str(value: str) -> Any:
    if value.isascii() or names.is_unicode(value):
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
}
_SEQUENCE_TAGS = {cls: tag for tag, cls in tree.SEQUENCE_TYPES.items()}
_MAPPING_TAGS = {cls: tag for tag, cls in tree.MAPPING_TYPES.items()}


def _refuse(path: str, reason: object) -> UnsavableError:
    if isinstance(reason, RefusalError) and reason.key is not None:
        path = names.join(path, names.component(reason.key, 0))
    return UnsavableError(f"cannot save {names.show(path)}: {reason}")


def _call_user_code(get: Callable[[Any], Any], value: Any, path: str) -> Any:
    """Run code that may be the user's, so that its failure gets a key path."""
    try:
        return get(value)
    except RefusalError as refusal:
        raise _refuse(path, refusal) from None
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        reason = f"taking the state of this {names.of_type(value)} raised {error!r}"
        raise _refuse(path, reason) from error


def _whole_strides(shape: tuple[int, ...], strides: list[int], region: Region) -> dict[str, Any]:
    """The attribute that gives a whole tensor the order of axes that this box of it has."""
    if region.kind == RANGE or (order := arrays.dense_order(shape, strides, 1)) is None:
        return {}
    whole, stride = [0] * len(shape), 1
    for axis in reversed(order):
        whole[axis], stride = stride, stride * max(region.shape[axis], 1)
    return {"strides": whole}


class Encoder:
    """One pass over a state. `table` ends with the structure's entry."""

    def __init__(
        self,
        state: Any,
        allow_pickle: bool = False,
        writers: Writers | None = None,
        timeout_s: float = arrays.TIMEOUT_S,
    ) -> None:
        self.table = Table()
        self.objects: list[StatefulObject] = []
        self.functions: list[tuple[str, str]] = []  # key paths and names
        self.warnings: list[str] = []
        self.unresumable: list[str] = []  # what is saved, but a new job could not rebuild
        self.models: list[model_info.Model] = []
        self._allow_pickle = allow_pickle
        self._first_names: dict[Hashable, str] = {}
        self._writers = writers or Writers()
        self._timeout_s = timeout_s
        self._shares: dict[str, list[Part]] = {}  # what other ranks may hold too, by name
        self._ancestors: set[int] = set()
        self._containers: dict[int, tuple[Any, str]] = {}  # by id, each with its first path
        self._shared: dict[str, list[str]] = {}  # all the paths of those that come again
        self._backends: dict[type, Backend] = {}
        self._copiers: dict[Backend, Callable[[Any], Any]] = {}
        self._postponed: list[tuple[list[Any], StatefulObject]] = []
        self._class_paths: dict[tuple[Kind, type], list[str]] = defaultdict(list)
        self._optimizer_dicts = 0
        self._in_key = False
        if state is None and self._writers.several:
            state = {}
        if type(state) in (*_SCALARS, bytes) or arrays.backend_for(state) is not None:
            raise _refuse("", f"it is a bare {names.of_type(state)}; put it in a dict")
        document = {"version": tree.VERSION, "root": self._node(state, "")}
        while self._postponed:
            self._postponed.sort(key=lambda pair: pair[1].handler.order)
            node, stateful = self._postponed.pop(0)
            _call_user_code(
                lambda each: each.handler.observe(each.value, self.objects), stateful, stateful.path
            )
            self._fill_object(node, stateful)
        if views := overlapping_views.groups(self._first_names):
            document["views"] = views
        if self._shared:
            document["shared"] = list(self._shared.values())
        self._containers.clear()
        self._find_unresumable()
        if self._writers.several:
            self._mark_replicas()
        if self.models:
            self.warnings.extend(model.warning for model in self.models if model.warning)
            self.table.add_opaque(model_info.ENTRY, model_info.records(self.models))
        if allow_pickle:
            self.table.add_opaque(tree.IMPORTS_ENTRY, b"")
        text = json.dumps(document, separators=(",", ":"), check_circular=False, allow_nan=False)
        self.table.add_opaque(names.STRUCTURE, text.encode("ascii"))

    def _find_unresumable(self) -> None:
        """A new optimizer has no state yet, and so none to show a restore the classes in it."""
        late = tuple(
            names.join(path, f"{handler.lazy_state_key}/")
            for handler, _, path in self.objects
            if handler.lazy_state_key is not None
        )
        for (kind, cls), paths in self._class_paths.items():
            if kind.decode is None or not all(path.startswith(late) for path in paths):
                continue
            if ClassLookup((), self._allow_pickle).find(kind, names.of_class(cls)) is None:
                self.unresumable.append(
                    f"{names.show(paths[0])}: it is a {names.of_class(cls)}, which a new "
                    "optimizer does not hold, so a restore could not rebuild it; pass that class "
                    "to ckptd.register or torch.serialization.add_safe_globals"
                )

    def _mark_replicas(self) -> None:
        backend = arrays.backend_for_tag("tensor")
        found = _plugins.REPLICAS.load("torch").Replicas(self.objects, self._optimizer_dicts)
        for tensor, holders in found.tensors:
            try:
                name = self._first_names.get(backend.layout(tensor))
            except RefusalError:  # it was not saved as one array
                continue
            if name is not None:
                self._shares.setdefault(name, [Part.whole(tensor, holders)])
        arrays.await_pinned(self.table.host_arrays, self._timeout_s)  # for their fingerprints
        found.mark(self.table, self._shares, self._writers)

    def _node(self, value: Any, path: str) -> Any:
        cls = type(value)
        if (backend := self._backends.get(cls)) is not None and not self._in_key:
            return self._array(backend, value, path)
        if (scalar := _SCALARS.get(cls)) is not None:
            return scalar(value)
        if cls is bytes:
            if len(value) <= _LARGEST_INLINE_BYTES or self._in_key:
                return ("bytes", _base64(value))
            self.table.add_opaque(path or names.ROOT, value)
            return ("blob", path or names.ROOT)
        if (backend := arrays.backend_for(value)) is not None:
            self._refuse_in_key(value, path)
            self._backends[cls] = backend
            return self._array(backend, value, path)
        return self._nested(value, path, None)

    def _nested(self, value: Any, path: str, kind: Kind | None) -> Any:
        ancestors, identity = self._ancestors, id(value)
        if identity in ancestors:
            raise _refuse(path, "it contains itself")
        if len(ancestors) >= tree.MAX_DEPTH:
            raise _refuse(path, f"it is nested more than {tree.MAX_DEPTH} levels deep")
        ancestors.add(identity)
        if (first := self._containers.setdefault(identity, (value, path)))[1] is not path:
            self._note_shared(value, first[1], path)
        if kind is not None:
            node = self._typed(kind, value, path)
        elif (cls := type(value)) in _MAPPING_TAGS:
            node = self._mapping(_MAPPING_TAGS[cls], value, path)
        else:
            node = self._branch(value, path)
        ancestors.remove(identity)
        return node

    def _note_shared(self, value: Any, first_path: str, path: str) -> None:
        if isinstance(value, list | dict) and not self._in_key and "%metadata" not in path:
            self._shared.setdefault(first_path, [first_path]).append(path)

    def _branch(self, value: Any, path: str) -> Any:
        if (tag := _SEQUENCE_TAGS.get(type(value))) is not None:
            return (tag, self._items(value, f"{path}/" if path else ""))
        if type(value) is Record and value.class_name:
            return ("typed", value.kind, self._node(value.saved_state(), path), value.class_name)
        if (kind := value_types.for_value(value)) is not None:
            return self._typed(kind, value, path)
        self._refuse_in_key(value, path)
        if (handler := handlers.handler_for(value)) is not None:
            return self._object(handler, value, path)
        if self._allow_pickle and isinstance(value, functools.partial):
            with contextlib.suppress(UnsavableError):  # then its name will have to do
                return self._typed(user.PICKLE, value, path)
        if (name := user.function_name(value)) is not None:
            if not isinstance(value, Placeholder):
                self.functions.append((path, name))
            return ("function", name)
        if self._allow_pickle:
            return self._typed(user.PICKLE, value, path)
        raise _refuse(path, f"its type {names.of_type(value)} is not supported; {_REMEDIES}")

    def _refuse_in_key(self, value: Any, path: str) -> None:
        if self._in_key:
            raise _refuse(
                path,
                f"it has a key or member of type {names.of_type(value)}; use a plain value, such "
                "as a name or a number, in its place",
            )

    def _key(self, key: Any, path: str) -> Any:
        outer, self._in_key = self._in_key, True
        node = self._node(key, path)
        self._in_key = outer
        return node

    def _items(self, items: Any, prefix: str) -> list[Any]:
        return [
            scalar(item)
            if (scalar := _SCALARS.get(type(item)))
            else self._node(item, f"{prefix}{i}")
            for i, item in enumerate(items)
        ]

    def _mapping(self, tag: str, value: dict[Any, Any], path: str) -> Any:
        """Nearly every value of a state passes this loop, so it takes the common ones itself."""
        keys, items, prefix = list(value), [], f"{path}/" if path else ""
        backends, verbatim = {} if self._in_key else self._backends, names.VERBATIM
        for position, (key, item) in enumerate(value.items()):
            level = key
            if type(key) is not str or key not in verbatim:
                level = names.component(key, position)
                scalar = _SCALARS.get(type(key))
                keys[position] = scalar(key) if scalar else self._key(key, path)
            if (cls := type(item)) in backends:
                items.append(self._array(backends[cls], item, prefix + level))
            elif cls in _SCALARS:
                items.append(_SCALARS[cls](item))
            elif cls is dict:
                items.append(self._nested(item, prefix + level, None))
            else:
                items.append(self._node(item, prefix + level))
        if tag == "dict":
            self._optimizer_dicts += "param_groups" in value
            return (tag, keys, items)
        metadata = getattr(value, "_metadata", None)
        if metadata is None:
            return (tag, keys, items)
        return (tag, keys, items, self._node(metadata, f"{prefix}%metadata"))

    def _typed(self, kind: Kind, value: Any, path: str) -> Any:
        parts = _call_user_code(kind.encode, value, path)
        state = self._key(parts, path) if kind.parts == "keys" else self._node(parts, path)
        if kind.named:
            self._class_paths[kind, kind.class_of(value)].append(path)
        if kind.named or kind is user.PICKLE:
            return ("typed", kind.tag, state, names.of_class(kind.class_of(value)))
        if kind.label is not None:
            return ("typed", kind.tag, state, kind.label(value))
        return ("typed", kind.tag, state)

    def _object(self, handler: handlers.Handler, value: Any, path: str) -> Any:
        self.objects.append(stateful := StatefulObject(handler, value, path))
        if (warning := handler.warning(value)) is not None:
            self.warnings.append(f"{names.show(path)} {warning}")
        node = ["object", names.of_type(value)]
        if handler.postponed:
            self._postponed.append((node, stateful))
        else:
            self._fill_object(node, stateful)
        return node

    def _fill_object(self, node: list[Any], stateful: StatefulObject) -> None:
        handler, value, path = stateful
        node.append(self._node(_call_user_code(handler.state, value, path), path))
        node.append(_call_user_code(handler.metadata, value, path))
        self.models.extend(handler.models(value, path))

    def _first_shard_name(self, part: Part, memory: Hashable, path: str) -> str:
        held = sum(math.prod(each.array.shape) for each in (part, *part.more))
        if not self._writers.several and held != math.prod(part.shape):
            raise _refuse(
                path,
                "it is sharded, and this process holds only a part of it; save it from all its "
                "ranks without distributed=False, or gather it first",
            )
        return self._first_names.setdefault((memory or part.identity or part, part.region), path)

    def _array(self, backend: Backend, value: Any, path: str) -> Any:
        layout = backend.ordinary_layout(value)
        if layout is None or not path or self._first_names.setdefault(layout, path) is not path:
            return self._any_array(backend, value, path)
        self.table.add(path, backend, value, layout)
        return (backend.tag, path) if layout[4] == HOST else (backend.tag, path, _ON_CUDA)

    def _add_rows(
        self, name: str, backend: Backend, array: Any, layout: Layout, region: Region | None
    ) -> None:
        view = layout.view
        if view is not None and (view.order is None or (region and region.kind == RANGE)):
            # Were the original freed, a later tensor could take its address and pass for a tie.
            self.table.keep(array, layout)
            if backend not in self._copiers:
                self._copiers[backend] = backend.copier(self._timeout_s)
            array = self._copiers[backend](array)
            layout = backend.layout(array)
        self.table.add(name, backend, array, layout, region)

    def _any_array(self, backend: Backend, value: Any, path: str) -> Any:
        try:
            array = backend.as_array(value)
            part = None if array is value else backend.part(value)
            layout = backend.layout(array)
            more = [] if part is None else [(p, backend.layout(p.array)) for p in part.more]
        except RefusalError as refusal:
            if (kind := value_types.for_value(value)) is None:
                raise _refuse(path, refusal) from None
            return self._nested(value, path, kind)
        path = path or names.ROOT
        region = None if part is None else part.region
        if part is not None and region is not None:
            first_name = self._first_shard_name(part, layout if layout.size_bytes else None, path)
        else:
            first_name = self._first_names.setdefault(layout, path) if layout.size_bytes else path
        if first_name is not path:
            self.table.rows.append((path, first_name))
        else:
            self._add_rows(path, backend, array, layout, region)
            for other, other_layout in more:
                self._add_rows(path, backend, other.array, other_layout, other.region)
            if part is not None:
                self._shares[path] = [part, *part.more]
        attributes = backend.attributes(array) or {}
        if region is not None and (strides := attributes.pop("strides", None)) and not more:
            attributes |= _whole_strides(array.shape, strides, region)
        if part is not None and part is not value:
            attributes["distributed"] = backend.sharding(value)
        if layout.view is not None and region is None and (axes := backend.repeats(array)):
            attributes["repeats"] = axes
        if layout.device != HOST:
            attributes |= _ON_CUDA
        return (backend.tag, path, attributes) if attributes else (backend.tag, path)

"""Plans the making of values as they were saved. It changes nothing.

Each node gives a function that makes its value once the tensors have been read.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ckptd._restore.read_plan import ReadPlan, Target
from ckptd._state import arrays, live_state, names, tree, value_types
from ckptd._state.arrays import Backend, Layout, Placement, RefusalError
from ckptd._state.class_lookup import ClassLookup
from ckptd._state.placeholders import Placeholder, Record
from ckptd._state.shards import Part, Region
from ckptd._state.tree import Array, Blob, Function, Mapping, Node, Object, Sequence, Typed, Value
from ckptd._state.value_types import Kind, user
from ckptd._state.value_types.base import replace_contents
from ckptd.errors import DamagedError, Error, UnsupportedError

Maker: TypeAlias = Callable[[], Any]

_TRUST_NAMES = "allow_pickle=True imports it, if you trust the checkpoint"
_BAD_PARTS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError)


def describe(node: Node) -> str:
    if isinstance(node, Array):
        return _describe_array(node.entry.dtype, node.entry.shape, node.attributes.get("dtype"))
    if isinstance(node, Object):
        return node.class_name
    if isinstance(node, Typed):
        return node.label or node.tag
    if isinstance(node, Function):
        return f"the name of {node.name}"
    if isinstance(node, Sequence | Mapping):
        return node.kind.__name__
    return "bytes" if isinstance(node, Blob) else names.of_type(node.value)


def _describe_array(dtype: str, shape: tuple[int, ...], element: Any) -> str:
    return f"{dtype} {list(shape)}" + ("" if element is None else f" holding {element}")


def _fitting_layout(node: Array, backend: Backend, array: Any, region: Region | None) -> Layout:
    layout, element = backend.layout(array), backend.element(array)
    entry, shape = node.entry, layout[1] if region is None else region.shape
    if (layout[0], shape, element) != (entry.dtype, entry.shape, node.attributes.get("dtype")):
        found = _describe_array(layout.dtype, shape, element)
        raise RefusalError(f"saved as {describe(node)}, but the live one is {found}")
    return layout


def _part_target(node: Array, backend: Backend, value: Any, part: Part, path: str) -> Target:
    array = part.array
    layout = _fitting_layout(node, backend, array, part.region)
    if backend.immutable(array):
        return Target(node, path, backend, value, "cpu")
    if layout.view and any(axis not in node.repeats for axis in backend.repeats(array)):
        raise RefusalError("the live tensor is an expanded view, but the saved one was not")
    return Target(node, path, backend, value, None, array, layout, True, part.region)


def child_path(path: str, key: Any, position: int, node: Node) -> str:
    """The path of a dict's item."""
    if type(node) is Array:
        return node.entry.name
    return names.join(path, names.component(key, position))


def _why_not_rebuilt(kind: Kind, class_name: str) -> str:
    if kind.decode is None:
        return f"saved as a {class_name}, which is restored only into a live one"
    return f"saved as a {class_name}, a class that is not at hand; pass it to ckptd.register"


def _short(class_name: str) -> str:
    return class_name.rpartition(".")[2]


class Builder:
    """All of `load`, and what a restore does not have to match. A hint is a live counterpart."""

    def __init__(self, classes: ClassLookup, allow_pickle: bool, device: Any = "cpu") -> None:
        """With no `device`, a new array goes where its live counterpart is, or where it was."""
        self.reads = ReadPlan()
        self.mismatches: list[str] = []
        self.placeholders: list[str] = []  # what is not rebuilt as itself
        self._classes = classes
        self.allow_pickle = allow_pickle
        self._device = device
        self.placement = Placement()
        self._placements: dict[int, Placement] = {}  # by the id of a node
        self._claims: dict[int, tuple[Any, Node]] = {}
        self._containers: dict[tuple[Any, ...], tuple[Node, Maker]] = {}
        self._generators: list[Maker] = []

    def mismatch(self, path: str, reason: object) -> None:
        self.mismatches.append(f"{names.show(path)}: {reason}")

    def keep(self, value: Any, path: str, reason: object) -> Maker:
        self.mismatch(path, reason)
        return lambda: value

    def build(self, node: Node, hint: Any, path: str, refill: bool = False) -> Maker:
        """Arrays in `hint` are read into if they fit and the placement allows it.

        With `refill`, so are its containers.
        """
        if isinstance(node, Array):
            return self._build_array(node, hint, path)
        if isinstance(node, Value):
            return lambda: node.value
        if (placement := self._placements.pop(id(node), None)) is not None:
            return self.build_placed(node, hint, path, placement)
        if not refill and isinstance(node, Mapping | Sequence) and node.shared is not None:
            return self._build_shared(node, hint, path)
        if isinstance(node, Mapping):
            return self._build_mapping(node, hint, path, refill)
        if isinstance(node, Sequence):
            return self._build_sequence(node, hint, path, refill)
        if isinstance(node, Typed):
            return self._build_typed(node, hint, path, refill)
        if isinstance(node, Object):
            return self._build_object(node, hint, path)
        if isinstance(node, Function):
            return self._build_function(node, hint, path)
        data = self.reads.add_blob(node.entry)
        return lambda: bytes(data)

    def _build_shared(self, node: Mapping | Sequence, hint: Any, path: str) -> Maker:
        """A list or dict that was saved in several places is made once."""
        key = (node.shared, self.placement.in_place, id(self.placement.beside))
        if (first := self._containers.get(key)) is not None and tree.are_same(first[0], node):
            return first[1]
        if isinstance(node, Mapping):
            make = self._build_mapping(node, hint, path, False)
        else:
            make = self._build_sequence(node, hint, path, False)
        made: list[Any] = []

        def make_once() -> Any:
            if not made:
                made.append(make())
            return made[0]

        self._containers.setdefault(key, (node, make_once))
        return make_once

    @contextlib.contextmanager
    def placing(self, placement: Placement) -> Iterator[None]:
        outer, self.placement = self.placement, placement
        try:
            yield
        finally:
            self.placement = outer

    def build_placed(self, node: Node, hint: Any, path: str, placement: Placement) -> Maker:
        with self.placing(placement):
            return self.build(node, hint, path)

    def place(self, node: Node, placement: Placement) -> None:
        """Have the arrays in a container placed so, when it is next built."""
        self._placements[id(node)] = placement

    def inline_value(self, node: Node) -> Any:
        """The value of a node that needs nothing to be read."""
        return self.build(node, None, "")()

    def _claim(self, hint: Any, node: Node) -> bool:
        """Whether a live value may be refilled: not if it stands for two different saved ones."""
        _, first = self._claims.setdefault(id(hint), (hint, node))
        return first is node or tree.are_same(first, node)

    def _build_object(self, node: Object, hint: Any, path: str) -> Maker:
        return self.build(node.state, hint, path)

    def _build_function(self, node: Function, hint: Any, path: str) -> Maker:
        """The live one stays, unless the job had changed to one of another name."""
        live_name = user.function_name(hint)
        if callable(hint) and (live_name is None or _short(live_name) == _short(node.name)):
            return lambda: hint
        function = self._classes.function(node.name)
        if function is None and live_name is not None:
            reason = f"saved as {node.name}, but the live one is {live_name}; {_TRUST_NAMES}"
            return self.keep(hint, path, reason)
        if function is None:
            self._note_placeholder(
                path, f"saved as {node.name}, which the live state lacks; {_TRUST_NAMES}"
            )
            function = Placeholder(node.name)
        return lambda: function

    def _note_placeholder(self, path: str, reason: str) -> None:
        self.placeholders.append(f"{names.show(path)}: {reason}")

    def read_into(
        self, node: Array, backend: Backend, value: Any, path: str, required: bool = True
    ) -> Target:
        """Raises RefusalError, and plans nothing, unless the entry fits `value`."""
        layout, entry = backend.ordinary_layout(value), node.entry
        if layout and layout[:2] == (entry.dtype, entry.shape) and "dtype" not in node.attributes:
            target = Target(node, path, backend, value, None, value, layout, required)
            self.reads.targets.append(target)
            return target
        array = backend.as_array(value)
        if array is not value and (part := backend.part(value)) is not None:
            targets = [_part_target(node, backend, value, p, path) for p in (part, *part.more)]
        else:
            targets = [_part_target(node, backend, value, Part(array, None), path)]
            targets[0].required = required
        self.reads.targets += targets
        return targets[0]

    def _device_for(self, node: Array, backend: Backend, hint: Any) -> Any:
        if self._device is not None:
            return self._device
        placement = self.placement
        # torch's loading code would move a moment to its parameter, and leave a counter.
        follows = placement.in_place and placement.beside is not None and bool(node.entry.shape)
        return backend.device_for(follows or "cuda" in node.attributes, hint, placement.beside)

    def _build_array(self, node: Array, hint: Any, path: str) -> Maker:
        backend = arrays.backend_for(hint) if hint is not None else None
        if backend is None or backend.tag != node.tag:
            backend, hint = arrays.backend_for_tag(node.tag), None
        if hint is not None and self.placement.in_place:
            with contextlib.suppress(RefusalError):
                target = self.read_into(node, backend, hint, path, required=False)
                if not target.required:  # it gets a new array if another has claimed that memory
                    target.device = self._device_for(node, backend, hint)
                return target.value
        if self._device is None:
            try:
                if (shard := backend.new_shard(node, hint, self.placement)) is not None:
                    return self.read_into(node, backend, shard, path).value
            except RefusalError as refusal:
                return self.keep(hint, path, refusal)
        target = Target(node, path, backend, hint, self._device_for(node, backend, hint))
        target.joins_live = self.placement.in_place
        self.reads.targets.append(target)
        return target.value

    def _build_sequence(self, node: Sequence, hint: Any, path: str, refill: bool) -> Maker:
        hints = hint if isinstance(hint, list | tuple) else ()
        makers = {
            i: self.build(item, hints[i] if i < len(hints) else None, names.join(path, i), refill)
            for i, item in enumerate(node.items)
            if not isinstance(item, Value)
        }
        in_place = refill and node.kind is list and type(hint) is list and self._claim(hint, node)

        def make() -> Any:
            items = [
                n.value if isinstance(n, Value) else makers[i]() for i, n in enumerate(node.items)
            ]
            return replace_contents(hint, items) if in_place else node.kind(items)

        return make

    def _build_mapping(self, node: Mapping, hint: Any, path: str, refill: bool) -> Maker:
        hints = hint if isinstance(hint, dict) else {}
        makers = [
            self._build_array(item, hints.get(key), item.entry.name)
            if type(item) is Array
            else self.build(item, hints.get(key), child_path(path, key, i, item), refill)
            for i, (key, item) in enumerate(zip(node.keys, node.items, strict=True))
        ]
        metadata = self.build(node.metadata, None, path) if node.metadata else None
        in_place = refill and hints is hint and self._claim(hint, node)

        def make() -> Any:
            result = node.kind()
            for key, make_item in zip(node.keys, makers, strict=True):
                result[key] = make_item()
            if in_place:
                result = replace_contents(hint, result)
            if metadata is not None and type(result) is not dict:
                result._metadata = metadata()
            return result

        return make

    def _class_for(self, kind: Kind, node: Typed, hint: Any) -> type | None:
        """The live value's class will do if it has only moved, as from `__main__` to a module."""
        if hint is not None and _short(names.of_class(kind.class_of(hint))) == _short(node.label):
            return kind.class_of(hint)
        return self._classes.find(kind, node.label)

    def _conflict(self, kind: Kind, node: Typed, hint: Any, cls: type | None) -> str | None:
        """Why the saved value cannot be put into `hint`, which is of this kind."""
        if kind.named and cls is None:
            return f"saved as {node.label}, but the live one is a {names.of_type(hint)}"
        if kind.label is not None and kind.label(hint) != node.label:
            return f"saved as {node.label}, but the live one is {kind.label(hint)}"
        if kind.fixed_parts and isinstance(node.state, Mapping):
            parts = kind.encode(hint)
            for key, item in zip(node.state.keys, node.state.items, strict=True):
                if key not in kind.fixed_parts or not tree.is_inline(item):
                    continue
                if (value := self.build(item, parts[key], "")()) != parts[key]:
                    return f"saved with {key} {value!r}, but the live one has {parts[key]!r}"
        return None

    @staticmethod
    def _changed_fields(kind: Kind, node: Typed, cls: type | None, like: Any) -> set[Any]:
        """Those that stand in the way of making the value."""
        if not isinstance(node.state, Mapping):
            return set()
        saved = set(node.state.keys)
        if kind.decode is None and like is not None:
            return saved ^ set(kind.encode(like))
        if cls is None or kind.fields is None:
            return set()
        fields = set(kind.fields(cls))
        return fields ^ saved if kind is user.NAMEDTUPLE else fields - saved

    def _build_typed(self, node: Typed, hint: Any, path: str, refill: bool) -> Maker:
        kind = value_types.for_tag(node.tag)
        if kind is user.PICKLE:
            if callable(hint) and node.label == "functools.partial" == names.of_type(hint):
                return lambda: hint  # its arguments may be live objects
            if not self.allow_pickle:
                raise UnsupportedError(
                    f"{names.show(path)} is a pickled {node.label}, and unpickling can run any "
                    "code; pass allow_pickle=True if you trust this checkpoint, or leave that key "
                    "out"
                )
        like = hint if hint is not None and live_state.kind_of(hint) is kind else None
        cls = self._class_for(kind, node, like) if kind.named else None
        if kind.build_shard is not None and self._device is None:
            try:
                if (make := kind.build_shard(self, node, cls, hint, path)) is not None:
                    return make
            except RefusalError as refusal:
                return self.keep(hint, path, refusal)
        refill = like is not None and (refill or kind.generator)
        if refill and (conflict := self._conflict(kind, node, like, cls)) is not None:
            return self.keep(hint, path, conflict)
        if kind.named and like is not None and kind.class_of(like) is not cls:
            like = None
        if different := self._changed_fields(kind, node, cls, like):
            shown = sorted(different, key=str)
            return self.keep(hint, path, f"the saved and the live {node.label} differ in {shown}")
        refill = refill and like is not None and self._claim(like, node)
        parts = None if like is None else live_state.parts_of(kind, like)
        make_parts = self.build(node.state, parts, path, refill and kind.refill is not None)
        if like is not None and kind.refill is not None and (refill or kind.decode is None):
            return self._refilling(kind, like, make_parts)
        if kind.decode is None or (kind.named and cls is None):
            if not isinstance(hint, Record):
                self._note_placeholder(path, _why_not_rebuilt(kind, node.label))
            return lambda: Record(make_parts(), node.label, node.tag)
        return self._decoding(kind, node, cls, make_parts, hint, path)

    def _refilling(self, kind: Kind, value: Any, make_parts: Maker) -> Maker:
        def make() -> Any:
            assert kind.refill is not None
            return kind.refill(value, make_parts())

        if kind.generator:
            self._generators.append(make)
        return make

    def _decoding(
        self, kind: Kind, node: Typed, cls: type | None, make_parts: Maker, hint: Any, path: str
    ) -> Maker:
        def make() -> Any:
            assert kind.decode is not None
            parts = make_parts()
            try:
                return kind.decode(parts, cls)
            except _BAD_PARTS as error:
                if isinstance(error, Error) or kind.named or kind is user.PICKLE:
                    raise
                raise DamagedError(f"{names.show(path)} is no {node.tag}: {error!r}") from error

        if kind.parts != "keys" or not tree.is_inline(node.state):
            return make
        try:  # now, while nothing has been changed
            value = make()
        except ValueError as error:
            return self.keep(hint, path, error)
        return lambda: value

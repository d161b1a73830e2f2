"""Pairs a stored tree with a live state, and finds every mismatch. It changes nothing."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from ckptd._restore.builder import Builder, Maker, child_path, describe
from ckptd._restore.read_plan import Target
from ckptd._state import arrays, handlers, live_state, names, tree, value_types
from ckptd._state.arrays import Backend, Placement, RefusalError
from ckptd._state.class_lookup import ClassLookup
from ckptd._state.handlers import StatefulObject
from ckptd._state.tree import Array, Function, Mapping, Node, Object, Sequence, Typed, Value
from ckptd._state.value_types import Kind, user
from ckptd._state.value_types.base import replace_contents

NEW_ARRAYS = Placement(in_place=False)
ONLY_SAVED = "in the checkpoint, but not in the live state"
ONLY_LIVE = "in the live state, but not in the checkpoint"


def _holds(node: Node, kinds: type | tuple[type, ...]) -> bool:
    return any(isinstance(part, kinds) for part in tree.walk(node))


class RestorePlan(Builder):
    """What restoring one checkpoint into the caller's containers, tensors and objects will do."""

    def __init__(self, classes: ClassLookup, allow_pickle: bool, strict: bool = True) -> None:
        super().__init__(classes, allow_pickle, None)
        self.strict = strict
        self.objects: list[StatefulObject] = []
        self.left_out: dict[str, dict[str, Any]] = {}  # see _backends/torch/modules/frozen_base.py
        self._postponed: list[tuple[Node, StatefulObject]] = []
        self.matched = 0
        self.replaced: list[str] = []  # the paths of objects that will keep nothing of their state
        self._loads: list[tuple[int, Callable[[], None]]] = []
        self._object_depth = 0
        self._plain_targets: list[Target] = []  # the live arrays that no object holds
        self._new_shards: list[tuple[Array, str]] = []
        self._late_makers: dict[int, Maker] = {}  # by a node's id: planned once all is matched
        self._allows_extra_keys = False
        self.unrequested: list[str] = []  # top-level keys that only the checkpoint has

    def load_objects(self, corrections: Iterable["RestorePlan"] = ()) -> None:
        """Each of the `corrections` loads an object again, right after its first load's peers."""
        loads = [*self._loads, *(load for plan in corrections for load in plan._loads)]
        for _, load in sorted(loads, key=lambda pair: pair[0]):
            load()
        for refill in self._generators:
            refill()

    def _is_data(self, value: Any) -> bool:
        return live_state.is_data(value, self.allow_pickle)

    def trial(self) -> "RestorePlan":
        """Another plan, to find out whether something would fit."""
        return RestorePlan(self._classes, self.allow_pickle)

    def match_root(self, node: Node, state: Any, path: str = "") -> Maker:
        """The root cannot be replaced. It may ask for only some of the checkpoint's keys."""
        make = self._match_root(node, state, path)
        while self._postponed:
            self._postponed.sort(key=lambda pair: pair[1].handler.order)
            saved, stateful = self._postponed.pop(0)
            stateful.handler.observe(stateful.value, self.objects)
            self._match_state_of(saved, stateful)
        self._place_new_shards()
        self._separate_copies()
        return make

    def _build_array(self, node: Array, hint: Any, path: str) -> Maker:
        if hint is None and self.placement.beside is None and "distributed" in node.attributes:
            self._new_shards.append((node, path))
            return lambda: self._late_makers[id(node)]()
        return super()._build_array(node, hint, path)

    def _place_new_shards(self) -> None:
        """Shards with no live counterpart follow a live tensor that was saved sharded as they were.

        The moving average of a sharded model is an example, if it is made at the first step.
        """
        models: dict[Any, Any] = {}
        for target in self.reads.targets if self._new_shards else ():
            shape, sharding = target.node.entry.shape, target.node.attributes.get("distributed")
            part = target.backend.part(target.live) if sharding else None
            if part is not None and part is not target.live:
                for key in ((shape, repr(sharding)), shape, None):
                    models.setdefault(key, target.live)
        for node, path in self._new_shards:
            shape, sharding = node.entry.shape, node.attributes["distributed"]
            twin = models.get((shape, repr(sharding)), models.get(shape))
            with self.placing(Placement(in_place=False, beside=models.get(None))):
                self._late_makers[id(node)] = super()._build_array(node, twin, path)
        self._new_shards.clear()

    def _separate_copies(self) -> None:
        """After `best = model.state_dict()`, a plain container holds an object's own memory.

        If the two were saved apart, the object keeps that memory and the container gets new arrays.
        """
        if not self._plain_targets or not self.objects:
            return
        plain = {id(target.node) for target in self._plain_targets}
        owned = {
            target.layout: target.node.entry.source
            for target in self.reads.targets
            if target.required and id(target.node) not in plain
        }
        copies = {
            id(t.node): t
            for t in self._plain_targets
            if t.layout is not None
            and t.layout.size_bytes
            and owned.get(t.layout, t.node.entry.source) != t.node.entry.source
        }
        self.reads.targets = [t for t in self.reads.targets if id(t.node) not in copies]
        for key, target in copies.items():
            self._late_makers[key] = self.build_placed(
                target.node, target.live, target.path, NEW_ARRAYS
            )

    def _match_root(self, node: Node, state: Any, path: str) -> Maker:
        if handlers.handler_for(state) is not None:
            return self.match(node, state, path)
        self._allows_extra_keys = not isinstance(node, Object)
        node = node.state if isinstance(node, Object) else node
        if isinstance(state, tuple):
            self._check_root_tuple(state)
        if (kind := live_state.kind_of(state)) is not None:
            return self._match_typed(node, kind, state, path)
        return self._match_container(node, state, path)

    def _check_root_tuple(self, state: tuple[Any, ...]) -> None:
        for index, item in enumerate(state):
            if self._is_data(item) and not live_state.can_be_refilled(item) and not callable(item):
                self.mismatch(str(index), "a value in a tuple cannot be replaced; pass a list")

    def match(self, node: Node, value: Any, path: str) -> Maker:
        """Make what belongs where `value` is: `value` itself, unless it cannot be changed."""
        backend = arrays.backend_for(value)
        if backend is not None and type(node) is Array:
            return self._match_array(node, backend, value, path)
        if (handler := handlers.handler_for(value)) is not None:
            return self._match_object(node, handler, value, path)
        is_pickle = isinstance(node, Typed) and node.tag == user.PICKLE.tag
        if (is_pickle and backend is None) or (isinstance(node, Function) and callable(value)):
            return self._replace(node, value, path)
        kind = live_state.kind_of(value)
        if kind is not None and kind.refill is not None and not isinstance(node, Value):
            return self._match_typed(node, kind, value, path)
        if self._is_data(value):
            return self._replace(node, value, path)
        if isinstance(node, Object):
            return self.match(node.state, value, path)
        if kind is not None:
            return self._match_typed(node, kind, value, path)
        return self._match_container(node, value, path)

    def _replace(self, node: Node, value: Any, path: str) -> Maker:
        if _holds(node, Object) and self._is_data(value):
            return self.keep(value, path, "the saved object has no live one to be loaded into")
        self.matched += 1
        return self.build(node, value, path, refill=True)

    def _build_object(self, node: Object, hint: Any, path: str) -> Maker:
        if (handler := handlers.handler_for(hint)) is not None:
            return self._match_object(node, handler, hint, path)
        if not isinstance(hint, dict):
            self._note_placeholder(
                path, f"saved as a {node.class_name}, with no live one to be loaded into"
            )
        return super()._build_object(node, hint, path)

    def _keep_other_kind(self, node: Node, value: Any, path: str) -> Maker:
        reason = f"saved as {describe(node)}, but the live one is a {names.of_type(value)}"
        return self.keep(value, path, reason)

    def _match_array(self, node: Array, backend: Backend, value: Any, path: str) -> Maker:
        try:
            target = self.read_into(node, backend, value, path)
        except RefusalError as refusal:
            return self.keep(value, path, refusal)
        self.matched += 1
        if self._object_depth:
            return target.value
        self._plain_targets.append(target)
        return lambda: self._late_makers.get(id(node), target.value)()

    def _match_typed(self, node: Node, kind: Kind, value: Any, path: str) -> Maker:
        """`value` is of that kind. A plain container will do for its saved parts."""
        same = isinstance(node, Typed) and node.tag == kind.tag
        if kind.parts != "strict":
            held = live_state.parts_of(kind, value) if same and kind.refill is not None else None
            if isinstance(node, Typed) and live_state.holds_weights(held):
                return self._refilling(kind, value, self._match_container(node.state, held, path))
            if same or (path and self._is_data(value) and not kind.named):
                return self._replace(node, value, path)
            return self._keep_other_kind(node, value, path)
        state, parts = node, kind.encode(value)
        if isinstance(node, Typed) and same:
            cls = self._class_for(kind, node, value) if kind.named else type(value)
            if cls is not kind.class_of(value) or not self._claim(value, node):
                return self._replace(node, value, path)
            if kind.fixed_parts and (conflict := self._conflict(kind, node, value, cls)):
                return self.keep(value, path, conflict)
            state = node.state
        elif kind.fixed_parts or not isinstance(node, Mapping | Sequence):
            return self._keep_other_kind(node, value, path)
        if kind.fields is None and path and self._is_data(parts):
            if type(parts) in (dict, list) and getattr(state, "kind", None) is not type(parts):
                return self._keep_other_kind(node, value, path)
            return self._refilling(kind, value, self._replace(state, parts, path))
        if kind is user.DATACLASS and isinstance(state, Mapping) and same:
            self._fit_attributes(state, value, parts, is_root=not path)
        return self._refilling(kind, value, self._match_container(state, parts, path))

    def _fit_attributes(
        self, node: Mapping, value: Any, parts: dict[str, Any], is_root: bool
    ) -> None:
        """Attributes that are no arguments of a dataclass may come, and go unless they matter."""
        assert user.DATACLASS.fields is not None
        for key in parts.keys() - {*node.keys, *user.DATACLASS.fields(type(value))}:
            if user.is_cache(value, key) or live_state.is_history(parts[key], pickled=True):
                del parts[key]
        for key, item in zip(node.keys, node.items, strict=True):
            if is_root and _holds(item, Object):  # the root may leave it out
                continue
            if hasattr(value, "__dict__") or key in value.__dataclass_fields__:
                parts.setdefault(key, None)

    def _match_container(self, node: Node, value: Any, path: str) -> Maker:
        state = node
        if isinstance(node, Typed) and value_types.for_tag(node.tag).parts == "strict":
            state = node.state
        if isinstance(value, dict | list) and not self._claim(value, state):
            value = copy.copy(value)  # one live container, as after `ema = params`, for two saved
        if isinstance(state, Mapping) and isinstance(value, dict):
            allows_extra_keys = self._allows_extra_keys and not path and bool(value)
            return self._match_dict(state, value, path, allows_extra_keys)
        if isinstance(state, Sequence) and isinstance(value, list | tuple):
            return self._match_sequence(state, value, path)
        return self._keep_other_kind(node, value, path)

    def _match_dict(
        self, node: Mapping, value: dict[Any, Any], path: str, allows_extra_keys: bool
    ) -> Maker:
        keys, makers = [], []
        for position, (key, item) in enumerate(zip(node.keys, node.items, strict=True)):
            if key in value:
                keys.append(key)
                makers.append(self.match(item, value[key], child_path(path, key, position, item)))
            elif allows_extra_keys:
                self.unrequested.append(names.show(child_path(path, key, position, item)))
            else:
                self.mismatch(child_path(path, key, position, item), ONLY_SAVED)
        if len(keys) != len(value):
            saved_keys = set(keys)
            for position, key in enumerate(value):
                if key not in saved_keys:
                    self.mismatch(names.join(path, names.component(key, position)), ONLY_LIVE)

        def make() -> Any:
            for key, make_item in zip(keys, makers, strict=True):
                value[key] = make_item()
            return value

        return make

    def _match_sequence(self, node: Sequence, value: Any, path: str) -> Maker:
        """A list takes the saved length, unless that would drop live weights or an object."""
        saved_count = len(node.items)
        if not live_state.is_history(value[saved_count:], self.allow_pickle) or (
            isinstance(value, tuple) and len(value) != saved_count
        ):
            reason = f"saved with {saved_count} items, but the live one has {len(value)}"
            return self.keep(value, path, reason)
        makers = [
            self.match(item, value[i] if i < len(value) else None, names.join(path, i))
            for i, item in enumerate(node.items)
        ]

        def make() -> Any:
            items = [make_item() for make_item in makers]
            if isinstance(value, list):
                return replace_contents(value, items)
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return type(value)(items)

        return make

    def _match_object(self, node: Node, handler: handlers.Handler, value: Any, path: str) -> Maker:
        if not isinstance(node, Object | Mapping):
            return self._keep_other_kind(node, value, path)
        self.objects.append(stateful := StatefulObject(handler, value, path))
        if handler.postponed:
            self._postponed.append((node, stateful))
        else:
            self._match_state_of(node, stateful)
        return lambda: value

    def _match_state_of(self, node: Node, stateful: StatefulObject) -> None:
        handler, value, path = stateful
        state, metadata = (
            (node.state, node.metadata) if isinstance(node, Object) else (node, handlers.BARE)
        )
        if conflicts := [] if metadata is handlers.BARE else handler.conflicts(value, metadata):
            for conflict in conflicts:
                self.mismatch(path, conflict)
            return
        self._object_depth += 1
        with self.placing(Placement()):
            load = handler.match(self, state, metadata, value, path)
        self._object_depth -= 1
        if load is None:
            make = self.build_for(handler, state, value, path)
            self._loads.append((handler.order, lambda: handler.load(value, make(), metadata)))
        else:
            self._loads.append((handler.order, load))

    def build_for(
        self,
        handler: handlers.Handler,
        node: Node,
        value: Any,
        path: str,
        placement: Placement = NEW_ARRAYS,
    ) -> Maker:
        """The state to hand to an object. By default it shares no array with the live state."""
        self.matched += 1
        wants_hints = _holds(node, (Array, Object, Typed, Function))
        template = handler.template(value) if wants_hints else None
        return self.build_placed(node, template, path, placement)

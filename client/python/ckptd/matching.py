"""Pairs a stored tree with a live state, and finds every mismatch. It changes nothing.

Each pairing gives a function that makes the value once the tensors have been read.
"""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

from ckptd import arrays, names, nodes, objects
from ckptd.arrays import Backend, Layout, RefusalError
from ckptd.nodes import Array, Blob, Mapping, Node, Object, Sequence, Value
from ckptd.transfer import Target, Transfer

Maker: TypeAlias = Callable[[], Any]

_EXTRA_STATE = "_extra_state"


def _is_data(live: Any, depth: int = 0) -> bool:
    """Whether it holds only plain values, so that nothing is lost by replacing it."""
    if not isinstance(live, dict | list | tuple):
        return live is None or isinstance(live, int | float | str | bytes)
    if objects.handler_for(live) or depth > nodes.MAX_DEPTH:
        return False
    items = live.values() if isinstance(live, dict) else live
    return all(_is_data(item, depth + 1) for item in items)


def _holds(node: Node, kind: type) -> bool:
    return any(isinstance(below, kind) for below in nodes.walk(node))


def _describe(node: Node) -> str:
    if isinstance(node, Array):
        return f"{node.entry.dtype} {list(node.entry.shape)}"
    if isinstance(node, Object):
        return node.class_name
    if isinstance(node, Sequence | Mapping):
        return node.kind.__name__
    return "bytes" if isinstance(node, Blob) else names.of_type(node.value)


def _live_layout(node: Array, backend: Backend, live: Any) -> Layout:
    """Raises RefusalError unless the entry can be read into `live`."""
    layout = backend.layout(live)
    if (layout.dtype, layout.shape) != (node.entry.dtype, node.entry.shape):
        raise RefusalError(
            f"saved as {_describe(node)}, but the live one is {layout.dtype} {list(layout.shape)}"
        )
    if layout.view is not None and not backend.writable(live):
        raise RefusalError("the live tensor is an expanded view, which cannot be written")
    return layout


def _refill(live: Any, value: Any) -> Any:
    """Put `value`'s contents into `live` where that can be done, since others may refer to it."""
    if isinstance(live, dict) and isinstance(value, dict):
        contents = [(key, _refill(live.get(key), item)) for key, item in value.items()]
        live.clear()
        for key, item in contents:
            live[key] = item
        return live
    if isinstance(live, list) and isinstance(value, list):
        live[:] = value
        return live
    return value


class Plan:
    """What restoring or loading one checkpoint will do."""

    def __init__(self, device: Any = "cpu") -> None:
        self.transfer = Transfer()
        self.mismatches: list[str] = []
        self.matched = 0
        self._device = device
        self._homes: dict[str, Any] = {}
        self._loads: list[tuple[objects.Handler, Any, Maker]] = []

    def mismatch(self, path: str, reason: object) -> None:
        self.mismatches.append(f"{names.show(path)}: {reason}")

    def load_objects(self) -> None:
        for handler, target, make in sorted(self._loads, key=lambda load: load[0].order):
            handler.load(target, make())

    # New values: all of `load`, and the states that objects are given.

    def build(self, node: Node, hint: Any, path: str) -> Maker:
        """Make the value as it was saved. Arrays in `hint` are read into if they fit."""
        if isinstance(node, Value):
            return lambda: node.value
        if isinstance(node, Blob):
            data = self.transfer.add_blob(node.entry)
            return lambda: bytes(data)
        if isinstance(node, Array):
            return self._build_array(node, hint, path)
        if isinstance(node, Object):
            if objects.handler_for(hint) is not None:
                return self.match(node, hint, path)
            return self.build(node.state, hint, path)
        if isinstance(node, Sequence):
            hints = hint if isinstance(hint, list | tuple) else ()
            makers = [
                self.build(item, hints[i] if i < len(hints) else None, names.join(path, i))
                for i, item in enumerate(node.items)
            ]
            return lambda: node.kind([make() for make in makers])
        return self._build_mapping(node, hint if isinstance(hint, dict) else {}, path)

    def _build_array(self, node: Array, hint: Any, path: str) -> Maker:
        home = self._homes.get(path.rpartition("/")[0]) if node.entry.shape else None
        target = Target(node, path, home or self._device)
        if (backend := arrays.backend_for(hint)) is not None:
            try:
                target.layout, target.array = _live_layout(node, backend, hint), hint
            except RefusalError:
                target.layout = None
        self.transfer.targets.append(target)
        return lambda: target.array

    def _build_mapping(self, node: Mapping, hints: dict[Any, Any], path: str) -> Maker:
        makers = [
            (key, self.build(item, hints.get(key), names.join(path, names.component(key, i))))
            for i, (key, item) in enumerate(zip(node.keys, node.items, strict=True))
        ]
        metadata = self.build(node.metadata, None, path) if node.metadata else None

        def make() -> Any:
            result = node.kind()
            for key, make_item in makers:
                result[key] = make_item()
            if metadata is not None:
                result._metadata = metadata()
            return result

        return make

    # The caller's own containers, tensors and objects, which are restored in place.

    def match_root(self, node: Node, state: Any) -> Maker:
        """The root cannot be replaced, and a dict there has fixed keys whatever it holds."""
        if objects.handler_for(state) is not None:
            return self.match(node, state, "")
        if isinstance(state, tuple):
            self._check_root_tuple(state)
        return self._match_container(node.state if isinstance(node, Object) else node, state, "")

    def _check_root_tuple(self, state: tuple[Any, ...]) -> None:
        for index, item in enumerate(state):
            if _is_data(item) and not isinstance(item, dict | list):
                self.mismatch(str(index), "a value in a tuple cannot be replaced; pass a list")

    def match(self, node: Node, live: Any, path: str) -> Maker:
        """Make what belongs where `live` is: `live` itself, unless it is plain data."""
        if (handler := objects.handler_for(live)) is not None:
            return self._match_object(node, handler, live, path)
        if _is_data(live):
            if _holds(node, Object):
                return self._keep(live, path, "the saved object has no live one to be loaded into")
            self.matched += 1
            make = self.build(node, None, path)
            return lambda: _refill(live, make())
        if isinstance(node, Object):
            node = node.state
        if (backend := arrays.backend_for(live)) is not None:
            return self._match_array(node, backend, live, path)
        return self._match_container(node, live, path)

    def _keep(self, live: Any, path: str, reason: object) -> Maker:
        self.mismatch(path, reason)
        return lambda: live

    def _keep_other_kind(self, node: Node, live: Any, path: str) -> Maker:
        reason = f"saved as {_describe(node)}, but the live one is a {names.of_type(live)}"
        return self._keep(live, path, reason)

    def _match_array(self, node: Node, backend: Backend, live: Any, path: str) -> Maker:
        if not isinstance(node, Array):
            return self._keep_other_kind(node, live, path)
        try:
            layout = _live_layout(node, backend, live)
        except RefusalError as refusal:
            return self._keep(live, path, refusal)
        self.matched += 1
        self.transfer.targets.append(Target(node, path, None, live, layout, required=True))
        return lambda: live

    def _match_container(self, node: Node, live: Any, path: str) -> Maker:
        if isinstance(node, Mapping) and isinstance(live, dict):
            return self._match_dict(node, live, path, self.match)
        if isinstance(node, Sequence) and isinstance(live, list | tuple):
            return self._match_sequence(node, live, path)
        return self._keep_other_kind(node, live, path)

    def _match_dict(
        self,
        node: Mapping,
        live: dict[Any, Any],
        path: str,
        match_item: Callable[[Node, Any, str], Maker],
    ) -> Maker:
        makers, saved_keys = [], set(node.keys)
        for position, (key, item) in enumerate(zip(node.keys, node.items, strict=True)):
            below = names.join(path, names.component(key, position))
            if key in live:
                makers.append((key, match_item(item, live[key], below)))
            else:
                self.mismatch(below, "in the checkpoint, but not in the live state")
        for position, key in enumerate(live):
            if key not in saved_keys:
                below = names.join(path, names.component(key, position))
                self.mismatch(below, "in the live state, but not in the checkpoint")

        def make() -> Any:
            for key, make_item in makers:
                live[key] = make_item()
            return live

        return make

    def _match_sequence(self, node: Sequence, live: Any, path: str) -> Maker:
        """A list takes the saved length, unless that would drop a live tensor or object."""
        saved_count = len(node.items)
        if not _is_data(live[saved_count:]) or (
            isinstance(live, tuple) and len(live) != saved_count
        ):
            reason = f"saved with {saved_count} items, but the live one has {len(live)}"
            return self._keep(live, path, reason)
        makers = [
            self.match(item, live[i] if i < len(live) else None, names.join(path, i))
            for i, item in enumerate(node.items)
        ]

        def make() -> Any:
            items = [make_item() for make_item in makers]
            if isinstance(live, list):
                return _refill(live, items)
            if all(new is old for new, old in zip(items, live, strict=True)):
                return live
            return getattr(live, "_make", type(live))(items)

        return make

    def _match_object(self, node: Node, handler: objects.Handler, live: Any, path: str) -> Maker:
        state, facts = (node.state, node.facts) if isinstance(node, Object) else (node, {})
        if not isinstance(node, Object | Mapping):
            return self._keep_other_kind(node, live, path)
        if conflicts := handler.conflicts(live, facts):
            for conflict in conflicts:
                self.mismatch(path, conflict)
            return lambda: live
        if handler.fixed:
            make = self._match_fixed(state, handler.template(live), path)
        else:
            self.matched += 1
            self._homes.update({names.join(path, k): v for k, v in handler.homes(live).items()})
            has_parts = _holds(state, Array) or _holds(state, Object)
            make = self.build(state, handler.template(live) if has_parts else None, path)
        self._loads.append((handler, live, make))
        return lambda: live

    def _match_fixed(self, node: Node, template: Any, path: str) -> Maker:
        """A module's state: the live one, with the saved values wherever they fit."""
        if not (isinstance(node, Mapping) and isinstance(template, dict)):
            return self._keep_other_kind(node, template, path)
        make_items = self._match_dict(node, copy.copy(template), path, self._match_fixed_item)
        metadata = self.build(node.metadata, None, path) if node.metadata else None

        def make() -> Any:
            state = make_items()
            if metadata is not None and hasattr(state, "_metadata"):
                state._metadata = metadata()
            return state

        return make

    def _match_fixed_item(self, node: Node, live: Any, path: str) -> Maker:
        backend = arrays.backend_for(live)
        if backend is not None and not path.endswith(_EXTRA_STATE):
            return self._match_array(node, backend, live, path)
        self.matched += 1
        return self.build(node, live, path)

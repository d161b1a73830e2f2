"""The part of a stored tree that `load(keys=...)` asks for."""

from collections.abc import Iterable
from typing import Any

from ckptd._state import names
from ckptd._state.tree import Mapping, Node, Object, Sequence, Typed
from ckptd.errors import InvalidError, NotFoundError

_MOST_KEYS_SHOWN = 20


def check(keys: Iterable[Any] | None) -> list[Any] | None:
    if keys is None:
        return None
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InvalidError(f'keys must be a list, such as ["model"], not {keys!r:.80}')
    return list(keys)


def first_levels(keys: list[Any]) -> list[Any]:
    """The top-level keys that these may lie below, if none of those has a "/"."""
    return [_levels(key, Mapping(dict, [], []))[0] for key in keys]


def _children(node: Node) -> Mapping:
    while isinstance(node, Object | Typed):
        node = node.state
    if isinstance(node, Sequence):
        return Mapping(dict, list(range(len(node.items))), node.items)
    return node if isinstance(node, Mapping) else Mapping(dict, [], [])


def _levels(wanted: Any, top: Mapping) -> tuple[Any, ...]:
    """A top-level key as it stands, else a key path or a tuple of keys."""
    if isinstance(wanted, str | tuple) and wanted and wanted not in top.keys:
        return tuple(wanted.split("/")) if isinstance(wanted, str) else wanted
    return (wanted,)


def _select(node: Node, wanted: list[tuple[Any, ...]], path: str, where: str) -> Node:
    if () in wanted:
        return node
    parent = _children(node)
    levels = [names.component(key, i) for i, key in enumerate(parent.keys)]
    positions = {key: i for keys in (levels, parent.keys) for i, key in enumerate(keys)}
    chosen: dict[int, list[tuple[Any, ...]]] = {}
    for first, *rest in wanted:
        try:
            chosen.setdefault(positions[first], []).append(tuple(rest))
        except (KeyError, TypeError):
            shown = ", ".join(map(repr, parent.keys[:_MOST_KEYS_SHOWN])) or "no keys"
            more = ", ..." if len(levels) > _MOST_KEYS_SHOWN else ""
            raise NotFoundError(
                f"{where} has no key {first!r} in {names.show(path)}, which has {shown}{more}"
            ) from None
    order = sorted(chosen)
    items = [_select(parent.items[i], chosen[i], names.join(path, levels[i]), where) for i in order]
    return Mapping(parent.kind, [parent.keys[i] for i in order], items, parent.metadata)


def select(root: Node, keys: list[Any], where: str) -> Node:
    """Whatever is cut down becomes a dict. `where` names the checkpoint in errors."""
    top = _children(root)
    return _select(root, [_levels(key, top) for key in keys], "", where)

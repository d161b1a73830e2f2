"""Between DCP's flat keys and a nested state with natural names."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ckptd._backends.torch.modules.frozen_base import METADATA_KEY
from ckptd.adapters.dcp import _compat

KeyPath = tuple[str | int, ...]


def left_out(state: Any) -> Any:
    """What a Trainable's state dict says of the weights that it leaves out. None for any other."""
    metadata = getattr(state, "__dict__", {}).get("_metadata")
    return metadata.get(METADATA_KEY) if isinstance(metadata, dict) else None


def _dict_for(original: Any) -> dict[Any, Any]:
    if (records := left_out(original)) is None:
        return {}
    result: OrderedDict[Any, Any] = OrderedDict()
    vars(result)["_metadata"] = {METADATA_KEY: records}
    return result


class _Tree:
    """DCP turns every key into text. The caller's state says which were numbers."""

    def __init__(self, original: Any) -> None:
        self.root = _dict_for(original)
        self._original = original
        self._keys: dict[int, dict[str, Any]] = {}

    def _below(self, original: Any, level: str | int) -> tuple[Any, Any]:
        if isinstance(original, Mapping) and isinstance(level, str):
            if id(original) not in self._keys:
                self._keys[id(original)] = {str(k): k for k in original if type(k) is int}
            key = self._keys[id(original)].get(level, level)
            return key, original.get(key)
        if isinstance(original, list) and isinstance(level, int) and level < len(original):
            return level, original[level]
        return level, None

    def place(self, path: KeyPath, value: Any) -> None:
        container: Any = self.root
        original = self._original
        for depth, level in enumerate(path, 1):
            key, original = self._below(original, level)
            if isinstance(container, list):
                container.extend([None] * (key + 1 - len(container)))
            else:
                container.setdefault(key, None)
            if depth == len(path):
                container[key] = value
            elif container[key] is None:
                container[key] = [] if isinstance(path[depth], int) else _dict_for(original)
            container = container[key]


def is_path_of(fqn: Any, path: Any) -> bool:
    return isinstance(path, tuple) and bool(path) and ".".join(map(str, path)) == fqn


def nested_state(original: Any, leaves: dict[str, Any], planner_data: Any) -> dict[Any, Any]:
    """The default planner's data has the path of each flat key. `original` may be None."""
    tree, paths = _Tree(original), planner_data if isinstance(planner_data, dict) else {}
    for fqn, leaf in leaves.items():
        tree.place(paths[fqn] if is_path_of(fqn, paths.get(fqn)) else (fqn,), leaf)
    if original is None:
        _number_parameters(tree.root)
    return tree.root


def _number_parameters(state: Any) -> None:
    """An optimizer's state dict has the same numbers as keys that its groups list."""
    if isinstance(state, dict):
        groups, moments = state.get("param_groups"), state.get("state")
        if isinstance(groups, list) and isinstance(moments, dict):
            listed = (g.get("params") or () for g in groups if isinstance(g, dict))
            numbers = {str(each): each for params in listed for each in params}
            state["state"] = {numbers.get(key, key): value for key, value in moments.items()}
        state = list(state.values())
    for inner in state if isinstance(state, list) else ():
        _number_parameters(inner)


def _key(container: Any, level: str | int) -> Any:
    if not isinstance(container, Mapping) or level in container:
        return level
    if str(level).isdecimal() and int(level) in container:
        return int(level)
    return next((key for key in container if str(key) == level), level)


def put(state: Any, path: KeyPath, value: Any) -> None:
    """DCP would add the key "0" beside the key 0, and leave the old value under that."""
    container = state
    try:
        for level in path[:-1]:
            container = container[_key(container, level)]
        container[_key(container, path[-1])] = value
    except (LookupError, TypeError):  # a planner's own path, which may not exist yet
        _compat.set_element(state, path, value)

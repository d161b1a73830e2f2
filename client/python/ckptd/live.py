"""Questions about the live state that a restore is given."""

import contextlib
import dataclasses
import sys
import typing
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

from ckptd import arrays, kinds, names, nodes, objects, registry
from ckptd.kinds import Kind, user
from ckptd.standins import Record

_SCALARS = frozenset((type(None), bool, int, float, str, bytes))
_CONTAINERS = frozenset((dict, list, tuple, OrderedDict, Counter, Record))


def kind_of(value: Any) -> Kind | None:
    return None if type(value) in _SCALARS or type(value) in _CONTAINERS else kinds.for_value(value)


def parts_of(kind: Kind, value: Any) -> Any:
    """None where a restore has no use for them, or the value has none to give yet."""
    try:
        return kind.encode(value) if kind.open else None
    except Exception:
        return None


def is_data(value: Any, pickled: bool, depth: int = 0) -> bool:
    """Whether it holds no tensor or object, so that nothing is lost by replacing it.

    `pickled` says that values of unknown types count as data.
    """
    if type(value) in _SCALARS:
        return True
    if depth > nodes.MAX_DEPTH:
        return False
    if type(value) in _CONTAINERS:
        items = value.values() if isinstance(value, dict) else value
        return all(is_data(item, pickled, depth + 1) for item in items)
    if arrays.backend_for(value) is not None:
        return False
    if (kind := kinds.for_value(value)) is not None:
        return not kind.generator and is_data(parts_of(kind, value), pickled, depth + 1)
    if objects.handler_for(value) is not None:
        return False
    return pickled or user.function_name(value) is not None


def is_history(value: Any, pickled: bool, depth: int = 0) -> bool:
    """Whether it is data but for arrays of one element, as a list of past losses is."""
    if arrays.backend_for(value) is not None:
        return all(extent == 1 for extent in getattr(value, "shape", (0,)))
    if type(value) in _CONTAINERS and depth <= nodes.MAX_DEPTH:
        items = value.values() if isinstance(value, dict) else value
        return all(is_history(item, pickled, depth + 1) for item in items)
    return is_data(value, pickled, depth)


def holds_weights(value: Any, depth: int = 0) -> bool:
    """Whether its containers hold an object or a parameter, which others go on referring to."""
    if type(value) in _CONTAINERS:
        items = value.values() if isinstance(value, dict) else value
        return depth <= nodes.MAX_DEPTH and any(holds_weights(item, depth + 1) for item in items)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.nn.Parameter):
        return True
    return objects.handler_for(value) is not None


def can_be_refilled(value: Any) -> bool:
    """Whether a restore can leave this very object in its place, with the saved contents."""
    if isinstance(value, dict | list) or objects.handler_for(value) is not None:
        return True
    kind = kind_of(value)
    if kind is None or kind.refill is None or kind is user.SUBCLASS:
        return False
    return kind is not user.NAMEDTUPLE and not user.is_frozen(value)


class Classes:
    """The classes and functions that saved names may stand for. None is ever imported."""

    def __init__(self, state: Any = None) -> None:
        self._unsearched = [state]
        self._seen: dict[int, Any] = {}
        self._classes: dict[str, type] = {}
        self._functions: dict[str, Any] = {}

    def find(self, kind: Kind, name: str) -> type | None:
        cls = registry.CLASSES.get(name)
        if cls is None:
            self._search()
            cls = self._classes.get(name)
        if cls is None or (kind.tag in user.BY_TAG and user.for_class(cls) is not kind):
            return None
        return cls

    def function(self, name: str) -> Any:
        """Only where the name is that of a single live one."""
        self._search()
        return self._functions.get(name) or registry.CLASSES.get(name)

    def _search(self) -> None:
        while self._unsearched:
            value = self._unsearched.pop()
            if type(value) not in _SCALARS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._unsearched.extend(self._visit(value))

    def _visit(self, value: Any) -> Iterable[Any]:
        if type(value) in _CONTAINERS or type(value) in (set, frozenset):
            return [*value, *value.values()] if isinstance(value, dict) else value
        if (kind := kinds.for_value(value)) is not None:
            if kind.named:
                self._add_class(type(value))
            return [parts_of(kind, value)]
        if (handler := objects.handler_for(value)) is not None:
            with contextlib.suppress(arrays.RefusalError):
                return [handler.template(value)]
        elif (name := user.function_name(value)) is not None and "<lambda>" not in name:
            self._functions[name] = None if name in self._functions else value
            if isinstance(value, type):
                self._add_class(value)
        return ()

    def _add_class(self, cls: Any) -> None:
        """With those in its fields' annotations, of which there may be no instance yet."""
        if isinstance(cls, type) and names.of_class(cls) not in self._classes:
            self._classes[names.of_class(cls)] = cls
            if dataclasses.is_dataclass(cls):
                with contextlib.suppress(Exception):  # an annotation may name anything
                    for annotation in typing.get_type_hints(cls).values():
                        self._add_class(annotation)
        for argument in typing.get_args(cls):
            self._add_class(argument)

"""The classes and functions that the names in a checkpoint may stand for.

A name alone never makes code run. It is looked up among what the program has vouched for: the
registry, the live state and torch's safe globals. A restore also takes a class of an imported
module if making an instance runs none of its code. Only `allow_pickle` lets a name be imported.
"""

import contextlib
import dataclasses
import importlib
import inspect
import sys
import typing
from collections.abc import Iterable
from typing import Any

from ckptd._state import arrays, handlers, live_state, names, registry, value_types
from ckptd._state.value_types import Kind, user


def _member(owner: Any, levels: list[str]) -> Any:
    """It asks no `__getattr__`, which may import. A method is nothing without its instance."""
    for level in levels:
        member = inspect.getattr_static(owner, level, None)
        if isinstance(owner, type) and inspect.isfunction(member):
            return None
        owner = getattr(owner, level) if isinstance(member, staticmethod | classmethod) else member
    return owner


def _global(name: str, imports: bool) -> Any:
    levels = name.split(".")
    for count in reversed(range(len(levels))):
        module_name = ".".join(levels[:count]) or "builtins"
        if imports and module_name not in sys.modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(module_name)
        if (module := sys.modules.get(module_name)) is None:
            continue
        if (found := _member(module, levels[count:])) is not None:
            return found
    return None


class ClassLookup:
    """`state` is the live state of a restore, and None for a load."""

    def __init__(self, state: Any = None, allow_pickle: bool = False) -> None:
        self._restores = state is not None
        self._imports = allow_pickle
        self._unsearched = [state]
        self._seen: dict[int, Any] = {}
        self._classes: dict[str, type] = {}
        self._functions: dict[str, Any] = {}
        self._outside: dict[tuple[Kind, str], type | None] = {}

    def find(self, kind: Kind, name: str) -> type | None:
        if name not in registry.CLASSES:
            self._search()
        cls = registry.CLASSES.get(name) or self._classes.get(name)
        if cls is not None:
            return cls if kind.accepts_class(cls) else None
        if (kind, name) not in self._outside:
            self._outside[kind, name] = self._find_outside(kind, name)
        return self._outside[kind, name]

    def _find_outside(self, kind: Kind, name: str) -> type | None:
        cls = registry.safe_globals().get(name)
        if cls is None and (self._restores or self._imports):
            cls = _global(name, self._imports)
            if not (self._imports or (isinstance(cls, type) and user.is_passive(kind, cls))):
                return None
        return cls if isinstance(cls, type) and kind.accepts_class(cls) else None

    def function(self, name: str) -> Any:
        """Of the live ones, only one whose name no other has."""
        self._search()
        found = self._functions.get(name) or registry.CLASSES.get(name)
        found = found or registry.safe_globals().get(name)
        if found is None and self._imports:
            found = _global(name.replace("torch._VariableFunctionsClass.", "torch."), True)
        return found if callable(found) else None

    def _search(self) -> None:
        while self._unsearched:
            value = self._unsearched.pop()
            if type(value) not in live_state.SCALARS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._unsearched.extend(self._visit(value))

    def _visit(self, value: Any) -> Iterable[Any]:
        if type(value) in live_state.CONTAINERS or type(value) in (set, frozenset):
            return [*value, *value.values()] if isinstance(value, dict) else value
        if (kind := value_types.for_value(value)) is not None:
            if kind.named:
                self._add_class(kind.class_of(value))
            return [live_state.parts_of(kind, value)]
        if (handler := handlers.handler_for(value)) is not None:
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

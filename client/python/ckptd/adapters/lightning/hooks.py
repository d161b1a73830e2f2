"""Wrappers around the methods of single objects: one Trainer, its strategy, its callbacks.

A hook is called as `hook(store, original, owner, *arguments)`, with the Store of the plug-in that
the Trainer or Fabric has at that moment. If it has another plug-in, only the original runs.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from ckptd.adapters.lightning import _compat
from ckptd.adapters.lightning.store import Store

Method = Callable[..., Any]


def store_near(*objects: Any) -> Store | None:
    """That of the first Trainer or strategy among them."""
    for each in objects:
        strategy = each.strategy if _compat.is_a(each, "Trainer") else each
        if _compat.is_a(strategy, "Strategy"):
            store = getattr(_compat.plugin_of(strategy), "store", None)
            return store if isinstance(store, Store) else None
    return None


def call(hook: Method, original: Method, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    store = store_near(owner, getattr(owner, "trainer", None), kwargs.get("trainer"), *args)
    if store is None:
        return original(*args, **kwargs)
    return hook(store, original, owner, *args, **kwargs)


class _Hooked:
    """It is no closure, since spawned ranks get their Trainer through pickle."""

    def __init__(self, owner: Any, name: str, hook: Method, replaced: Method | None) -> None:
        self.owner, self.name, self.hook, self.replaced = owner, name, hook, replaced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cls = type(self.owner)
        original = self.replaced or inspect.getattr_static(cls, self.name).__get__(self.owner, cls)
        return call(self.hook, original, self.owner, *args, **kwargs)


def attach(owner: Any, name: str, hook: Method) -> None:
    """In the place of any earlier hook on that method."""
    present = vars(owner).get(name)
    replaced = present.replaced if isinstance(present, _Hooked) else present
    setattr(owner, name, _Hooked(owner, name, hook, replaced))


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute of an object or a module, for the length of the block."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)

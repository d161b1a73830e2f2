"""Keeps the garbage collector out of work that makes a few objects for every tensor."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

_T = TypeVar("_T")

_paused = False


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Its full passes would visit every object of the process, again and again, and free none."""
    global _paused
    if not gc.isenabled():
        yield
        return
    try:
        _paused = True
        gc.disable()
        yield
    finally:
        _resume()


def without(work: Callable[[], _T]) -> _T:
    """What the work's variables held is freed before the pause ends, and so is never visited."""
    with paused():
        return work()


def _resume() -> None:
    global _paused
    if _paused:
        _paused = False
        gc.enable()


# Asking a loader for its state may fork its workers, which never leave the pause by themselves.
os.register_at_fork(after_in_child=_resume)

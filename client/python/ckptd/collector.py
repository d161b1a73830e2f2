"""Keeps the garbage collector out of work that makes a few objects for every tensor."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Its full passes would visit every object of the process, again and again, and free none."""
    enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()

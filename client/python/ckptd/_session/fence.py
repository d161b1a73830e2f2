"""The fence of a save whose tensors are still being copied. docs/how-to/overlap.md is the manual.

The library hands such a save to the daemon in any call that implies a fence. Only this side can
tell whether the tensors were changed meanwhile, so each of those calls follows `Fence.complete`.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ckptd import _native, _plugins
from ckptd._session import pending_paths
from ckptd._session.other_writers import await_other_writers
from ckptd._state.arrays import TIMEOUT_S, Table
from ckptd.errors import Error, ReentryError


class Deferred(Protocol):
    """The tensors that a save leaves to the background. It keeps their memory alive."""

    mask: bytes  # for each row of the save, whether it is among them

    def first_change(self) -> str | None:
        """Why the save must be given up, if it must."""

    def uses(self, owner: object) -> bool:
        """Whether this tensor or storage shares its memory with one of them."""


class Fence:
    """One run's. It has its own lock, so that a step never waits behind a wait for the disk."""

    def __init__(self, handle: _native.Handle, directory: str) -> None:
        self._handle = handle
        self._directory = directory
        self._lock = threading.RLock()
        self._busy = False
        self._after_fence: list[Callable[[], None]] = []
        self.deferred: Deferred | None = None
        _fences.add(self)
        _install_hooks()  # the first save may come inside a step's closure

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        with self._lock:
            if self._busy:
                raise ReentryError(
                    f"the Checkpointer of {self._directory} was called from inside its fence; in "
                    "a signal handler, set a flag and act on it in the training loop"
                )
            try:
                self._busy = True
                yield
            finally:
                self._busy = False

    @contextlib.contextmanager
    def saving(self, deferred: Deferred) -> Iterator[None]:
        """Around the library's call, which may accept the save and still raise."""
        with self._held():
            try:
                self.deferred = deferred
                yield
            finally:
                if not self._handle.last_ticket():
                    self.deferred = None

    def postpone(self, work: Callable[[], None]) -> bool:
        """Do `work`, which would imply a fence, after the fence. False if none is due."""
        with self._held():
            if self.deferred is not None:
                self._after_fence.append(work)
            return self.deferred is not None

    def complete(self) -> None:
        """If this raises, the tensors may still be read, and the fence is still due."""
        if self.deferred is None:
            return
        with self._held():
            if (deferred := self.deferred) is None:
                return
            self._handle.finish_copy()  # first, since another thread may write after the check
            if (reason := deferred.first_change()) is None:
                self._handle.fence()
            else:
                self._handle.abandon(reason.encode(errors="backslashreplace"))
            while self._after_fence:
                self._after_fence.pop(0)()
            self.deferred = None

    def abandon(self) -> None:
        """Before the handle is closed, which would hand over a save that was not checked."""
        with self._held():
            if self.deferred is not None:
                with contextlib.suppress(Error):  # the save fails all the same
                    self._handle.abandon(b"the run was closed while its fence was waiting")

    def close(self) -> None:
        """After the handle is closed."""
        self.deferred = None
        self._after_fence.clear()
        _fences.discard(self)
        for hooks in _plugins.FENCE_HOOKS.loaded():
            hooks.remove_unless(lambda: bool(_fences))


_fences: set[Fence] = set()
os.register_at_fork(after_in_child=_fences.clear)


def _install_hooks() -> None:
    for hooks in _plugins.FENCE_HOOKS.active():
        hooks.install()


def deferrable(table: Table, objects: list[Any], timeout_s: float = TIMEOUT_S) -> Deferred | None:
    """None if these objects leave nothing of the table to the background."""
    if table.needs_fence:
        return None
    _install_hooks()
    for plugin in _plugins.DEFERRED_TENSORS.active():
        found: Deferred = plugin.Deferred(table, objects, timeout_s)
        if any(found.mask):
            return found
    return None


def fence_all() -> None:
    for fence in _fences.copy():
        fence.complete()


def fence_users(owner: object) -> None:
    for fence in _fences.copy():
        if (deferred := fence.deferred) is not None and deferred.uses(owner):
            fence.complete()


def open_reader(path: bytes, options: dict[str, int | bytes]) -> _native.Reader:
    """A reader implies a fence of the run that it reads."""
    fence_all()
    pending_paths.await_path(path)
    if not os.path.isdir(path):  # a lone file, which a killed job's daemon may be about to replace
        await_other_writers(os.path.dirname(os.path.realpath(os.fsdecode(path))), TIMEOUT_S)
    return _native.open_reader(path, options)

"""The saves of `dcp.async_save`, whose failure reaches only a future that nobody may ever ask.

Such a failure is raised by `wait` or `close`, or else fails the process's exit. It is forgotten
only once the script has asked the future, and has saved to that run again.
"""

import atexit
import concurrent.futures
import logging
import multiprocessing.util
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ckptd._session import exit_status
from ckptd.errors import Error, RanksError, UnsavableError, printable

_POLL_S = 0.02


class Upload:
    """One call. `future` is None until DCP has made it."""

    def __init__(self) -> None:
        self.future: concurrent.futures.Future[Any] | None = None
        self.run = ""
        self.was_asked = False
        self.was_copied = False
        self.is_noted = False

    def follow(self, future: "concurrent.futures.Future[Any]") -> None:
        """Make this the newest upload."""
        global _newest, _hooked_pid
        self.future, _newest = future, self
        for name in ("result", "exception"):
            setattr(future, name, self._asking(getattr(future, name)))
        if multiprocessing.parent_process() is not None and _hooked_pid != os.getpid():
            _hooked_pid = os.getpid()  # a forked child of multiprocessing skips atexit's handlers
            multiprocessing.util.Finalize(None, _report_lost, exitpriority=0)

    def _asking(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def ask(timeout: float | None = None) -> Any:
            try:
                return method(timeout)
            finally:
                self.was_asked |= self.future is not None and self.future.done()

        return ask


def stand_in(
    worker: threading.Thread, copied: threading.Event
) -> "concurrent.futures.Future[None]":
    """For a future of DCP's that cannot be found. It is done once the state is copied or lost."""
    future: concurrent.futures.Future[None] = concurrent.futures.Future()

    def watch() -> None:
        while not copied.wait(_POLL_S) and worker.is_alive():
            pass
        if copied.is_set():
            future.set_result(None)
        else:
            future.set_exception(RuntimeError("its future has the cause"))

    threading.Thread(target=watch, daemon=True).start()
    return future


class _Loss(NamedTuple):
    run: str
    error: Error
    upload: Upload | None  # None under a stager of the user's, whose future is not known


_newest: Upload | None = None  # DCP's collectives of two saves must not interleave
_lost: list[_Loss] = []
_hooked_pid = 0


def _forget_all() -> None:
    global _newest
    _newest = None
    _lost.clear()


os.register_at_fork(after_in_child=_forget_all)


def await_newest() -> None:
    """A planner's failure, or another rank's, is seen only here."""
    if (upload := _newest) is None or upload.future is None:
        return
    concurrent.futures.wait([upload.future])
    if upload.is_noted or upload.future.cancelled():
        return
    if (cause := concurrent.futures.Future.exception(upload.future)) is not None:
        kind = RanksError if upload.was_copied else UnsavableError
        note_failure(upload.run, kind(f"async_save failed: {cause}"), upload)


def note_failure(run: str, error: Error, upload: Upload | None) -> None:
    logging.getLogger("ckptd").error("%s", printable(f"{run}: {error}"))
    _lost.append(_Loss(os.path.realpath(run), error, upload))
    if upload is not None:
        upload.is_noted = True


def note_new_save(run: str) -> None:
    key = os.path.realpath(run)
    _lost[:] = [
        loss
        for loss in _lost
        if loss.run != key or (loss.upload is not None and not loss.upload.was_asked)
    ]


def runs_with_losses() -> set[str]:
    return {loss.run for loss in _lost}


def raise_lost(run: str) -> None:
    errors = [loss.error for loss in _lost if loss.run == run]
    _lost[:] = [loss for loss in _lost if loss.run != run]
    if errors:
        raise errors[0]


@atexit.register
def _report_lost() -> None:
    await_newest()
    while _lost:
        loss = _lost.pop(0)
        exit_status.report(f"closing {loss.run}: {loss.error}")

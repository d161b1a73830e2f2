"""The life of a run that is open for writing: its lock, its tickets and its end.

Each call takes the lock, completes a fence that is due, and works on the library's handle. `close`
waits for every save, copies each outcome into its `Save`, and frees the handle.

The library raises a save's failure once. If that cannot reach the script, because another
exception is on its way or the wait was interrupted, `exit_status` reports it. A call from inside
another one, as by a signal handler, is refused. In a forked child or a pickled copy, `close` does
nothing and every other call raises.
"""

import contextlib
import functools
import logging
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from ckptd import _native
from ckptd._session import exit_status, fence, pending_paths
from ckptd._session.follow_ups import FollowUps
from ckptd._session.validation import Extras, Options
from ckptd._state.arrays import Table, await_pinned
from ckptd._state.stock_file import StockFile
from ckptd.errors import ClosedError, Error, ReentryError, WaitTimeoutError, printable, warn

_T = TypeVar("_T")

State: TypeAlias = Literal["accepted", "staged", "durable", "failed", "superseded", "skipped"]

ALL_SAVES = 0
_STATES: dict[int, State] = {1: "accepted", 2: "staged", 3: "durable", 4: "failed", 5: "superseded"}
_KEEP_ALIVE_POLL_S = 0.005

# The open runs that were asked should_stop. Signals are watched for as long as there is one.
_watching: set["Run"] = set()
_watch_lock = threading.RLock()


def _forget_watchers() -> None:
    global _watch_lock
    _watching.clear()
    _watch_lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_watchers)


@dataclass(frozen=True)
class Stats:
    """A Checkpointer's counters at one moment."""

    epoch: int
    saves_accepted: int
    saves_durable: int
    saves_failed: int
    busy_waits: int  # saves that found every slot busy
    busy_wait_ns: int  # the time that they waited
    last_stall_ns: int  # the library's share of the last save, and of its fence
    total_stall_ns: int
    last_raw_bytes: int  # of the last durable save
    last_stored_bytes: int
    slot_bytes: int  # the size of each slot
    slots: int
    pinned: int  # slots that are pinned for CUDA
    daemon_pid: int  # 0 while not connected
    saves_skipped: int
    saves_superseded: int
    saves_windowed: int
    windowed: int  # 1 if the slot is smaller than the state
    restored_from_memory_bytes: int  # by the last restore; the rest came from the disk


@dataclass(eq=False)
class Save:
    """One save or removal. Its outcome is written here when the run closes."""

    number: int  # 0 if it was skipped, or is a removal that the library does not have
    final_state: State = "accepted"
    failure: Error | None = None
    was_awaited: bool = False  # a use of its file has raised its failure


def is_crash(cause: BaseException | None) -> bool:
    """An exit or Ctrl-C is none."""
    return isinstance(cause, Exception)


def _reason(error: BaseException) -> bytes:
    text = "".join(traceback.format_exception_only(error)).strip().replace("\0", "?")
    return text.encode(errors="backslashreplace")


def _log(failure: str, is_loss: bool) -> None:
    logger = logging.getLogger("ckptd")
    if logger.hasHandlers() or not is_loss:  # with no handler, a loss would be printed twice
        logger.error("%s", printable(failure))
    if is_loss:
        exit_status.report(failure)


class Run:
    """One thread at a time works on the handle; others wait their turn."""

    def __init__(
        self, handle: _native.Handle | None, directory: str, pid: int, overlaps: bool = False
    ) -> None:
        """With no handle it is inert, as it is in any process but `pid`."""
        self._handle = handle
        self.directory = directory
        self._pid = pid
        self._lock = threading.RLock()
        self._busy = False
        self._saves: weakref.WeakSet[Save] = weakref.WeakSet()
        self._final_stats: Stats | None = None
        self._freed = threading.Event()
        self._signals_at_open = _native.signal_count()
        self._was_signalled = False
        self._failures_raised = 0  # how many saves had failed when a call last raised
        self.has_crashed = False  # monitors are told so at the close
        self.how_closed = "is closed"
        self.has_retention = False  # whether it was opened with a keep_ option
        self.follow_ups = FollowUps()
        self.fence = fence.Fence(handle, directory) if handle and overlaps else None

    def __reduce__(self) -> tuple[Any, ...]:
        return (Run, (None, self.directory, self._pid))

    @property
    def _inert(self) -> bool:
        return self._handle is None or os.getpid() != self._pid

    @property
    def is_open(self) -> bool:
        return not self._inert and not self._freed.is_set()

    @property
    def handle(self) -> _native.Handle:
        self._check_process()
        assert self._handle is not None
        return self._handle

    def exclusive(self, work: Callable[[], _T], if_closed: Callable[[], _T] | None = None) -> _T:
        """Do `work` under the lock. Re-entry by the thread that holds it is refused."""
        self._check_process()
        with self._lock:
            if self._busy:
                raise ReentryError(
                    f"the Checkpointer of {self.directory} was called from inside one of its own "
                    "calls; in a signal handler, set a flag and act on it in the training loop"
                )
            if self._final_stats is not None:
                if if_closed is None:
                    raise ClosedError(f"the Checkpointer of {self.directory} {self.how_closed}")
                return if_closed()
            try:
                self._busy = True
                return work()
            finally:
                self._busy = False

    def fenced(self, work: Callable[[], _T], if_closed: Callable[[], _T] | None = None) -> _T:
        """`exclusive`, for work that implies a fence."""

        def fence_and_work() -> _T:
            try:
                with exit_status.raising():
                    self._complete_fence()
                    return work()
            except Error as error:
                if not isinstance(error, WaitTimeoutError):
                    self._failures_raised = self.stats().saves_failed
                raise

        return self.exclusive(fence_and_work, if_closed)

    def _complete_fence(self) -> None:
        if self.fence is not None:
            self.fence.complete()

    def _check_process(self) -> None:
        if self._inert:
            raise ClosedError(
                f"the Checkpointer of {self.directory} belongs to process {self._pid}, and cannot "
                "be used in a forked child or through a copy"
            )

    def save(self, step: int, table: Table, extras: Extras) -> Save:
        """Call this under the lock."""
        with self._holding(table):
            self.handle.save(step, table.rows, *extras)
        return self._last_save()

    @contextlib.contextmanager
    def _holding(self, table: Table) -> Iterator[None]:
        try:
            yield
        finally:  # a save that raises an earlier one's failure has still been accepted
            number = self.handle.last_ticket()
            if number and table.device_arrays:
                holder = (number, table.device_arrays)
                threading.Thread(target=self._keep_alive, args=holder, daemon=True).start()
            if number and table.needs_fence:
                self.handle.fence()

    def _last_save(self) -> Save:
        number = self.handle.last_ticket()
        return self._track(number) if number else Save(0, "skipped")

    def save_file(
        self,
        file: StockFile,
        target: Options,
        timeout_s: float,
        paths: list[str],
        capture_folder: str | None,
    ) -> Save:
        """`paths` are those at which it will appear."""

        def work() -> Save:
            await_pinned(file.table.host_arrays, timeout_s)
            try:
                with self._holding(file.table):
                    self.handle.save_file(
                        file.table.rows, file.metadata, target | {"format": file.format}
                    )
            finally:
                save = self._last_save()
                is_done = functools.partial(self._is_done, save, capture_folder is None)
                wait = functools.partial(self._wait_once, save)
                for path in paths if save.number else ():
                    pending_paths.add(pending_paths.Pending(path, capture_folder, is_done, wait))
            return save

        return self.fenced(work)

    def _is_done(self, save: Save, is_lone: bool) -> bool:
        """A failure is due until some call has raised it."""
        if not self.is_open or save.was_awaited:
            return True
        state = self.state(save)
        if state == "failed":
            return is_lone and self.stats().saves_failed <= self._failures_raised
        return state == "durable"

    def _wait_once(self, save: Save) -> None:
        try:
            self.wait(save)
        finally:
            save.was_awaited = self.state(save) == "failed"

    def end_capture(self, extras: Extras, on_accepted: Callable[[Save], None] | None) -> Save:
        """Call this under the lock."""
        try:
            self.handle.capture_end(*extras)
        finally:  # a save that raises an earlier one's failure has still been accepted
            save = self._last_save()
            if save.number and on_accepted is not None:
                on_accepted(save)
        return save

    def abandon_capture(self, cause: BaseException) -> None:
        """Call this under the lock."""
        self.handle.capture_abandon(_reason(cause))

    def save_deferring(
        self, step: int, table: Table, extras: Extras, deferred: fence.Deferred
    ) -> Save:
        """Call this under the lock."""
        assert self.fence is not None
        with self.fence.saving(deferred):
            self.handle.save(step, table.rows, *extras, deferred.mask)
        return self._last_save()

    def report_refusal(self, step: int, error: Exception) -> None:
        """Call this under the lock."""
        self.handle.report_refusal(step, _reason(error))

    def remove(self, removal: Options) -> Save:
        """Call this under the lock. It waits for a fence that is due, and does not hasten it."""
        postponed = Save(0)

        def send() -> None:
            try:
                postponed.number = self.handle.remove(removal)
            except Error as error:
                postponed.final_state, postponed.failure = "failed", error.with_traceback(None)
                warn(f"a removal in {self.directory} failed: {error}")
            else:
                postponed.final_state = "accepted" if postponed.number else "skipped"
                self._saves.add(postponed)

        if self.fence is not None and self.fence.postpone(send):
            return postponed
        number = self.handle.remove(removal)
        return self._track(number) if number else Save(0, "skipped")

    def _track(self, number: int) -> Save:
        save = Save(number)
        self._saves.add(save)
        return save

    def _keep_alive(self, number: int, device_arrays: list[Any]) -> None:
        """Keep CUDA tensors from the allocator while they are being copied, and no longer."""
        try:
            while _STATES[self.handle.save_state(number)] == "accepted":
                time.sleep(_KEEP_ALIVE_POLL_S)
        except ClosedError:
            self._freed.wait()
        device_arrays.clear()

    def state(self, save: Save) -> State:
        self._check_process()
        if not save.number:
            return save.final_state
        try:
            return _STATES[self.handle.save_state(save.number)]
        except ClosedError:
            return save.final_state

    def wait(self, save: Save) -> None:
        def raise_outcome() -> None:
            if save.final_state not in ("durable", "superseded", "skipped"):
                raise save.failure or ClosedError(
                    f"the Checkpointer of {self.directory} was closed before this save was durable"
                )

        if save.number or save.final_state != "skipped":
            self.fenced(
                lambda: self.await_number(save.number) if save.number else raise_outcome(),
                raise_outcome,
            )

    def await_number(self, number: int) -> None:
        """Call this under the lock. It waits for a save, or ALL_SAVES, and for their follow-ups."""
        self.handle.wait(number)
        self.follow_ups.finish_due()

    def should_stop(self) -> bool:
        self._check_process()
        with _watch_lock:
            if self._freed.is_set():
                return self._was_signalled
            _watching.add(self)
            _native.watch_signals()
        return _native.signal_count() != self._signals_at_open

    def stats(self) -> Stats:
        self._check_process()
        try:
            return Stats(**self.handle.stats())
        except ClosedError:
            assert self._final_stats is not None
            return self._final_stats

    def close(self) -> None:
        if not self._inert:
            with exit_status.raising():
                self.exclusive(self._close, if_closed=lambda: None)

    def close_after(self, cause: BaseException) -> None:
        """Logs a failure and fails the exit, since raising it would hide `cause`."""
        self.has_crashed |= is_crash(cause)
        try:
            self.close()
        except Exception as error:
            is_repeat = isinstance(error, WaitTimeoutError) and isinstance(cause, WaitTimeoutError)
            is_loss = not (is_repeat or isinstance(error, Warning | ReentryError))
            _log(f"closing {self.directory}: {error}", is_loss)

    def _close(self) -> None:
        was_interrupted = has_timed_out = False
        try:
            if self.has_crashed:
                self.handle.report_crash()
            self._complete_fence()
            self.handle.flush()
            self.await_number(ALL_SAVES)
        except BaseException as error:
            was_interrupted = not isinstance(error, Error)
            has_timed_out = isinstance(error, WaitTimeoutError)
            raise
        finally:
            if self.fence is not None:
                self.fence.abandon()
            self._record_outcomes(log=was_interrupted or has_timed_out)
            self.follow_ups.close()
            self._final_stats = last = self.stats()
            finished = last.saves_durable + last.saves_failed + last.saves_superseded
            try:
                self.handle.close()
            finally:
                self._end()
                if was_interrupted and finished < last.saves_accepted:
                    exit_status.report(
                        f"closing {self.directory} was interrupted before every save was durable"
                    )

    def _end(self) -> None:
        if self.fence is not None:
            self.fence.close()
        with _watch_lock:
            if _watching == {self}:
                _native.unwatch_signals()
            _watching.discard(self)
            self._was_signalled = _native.signal_count() != self._signals_at_open
            self._freed.set()

    def _record_outcomes(self, log: bool) -> None:
        """Asking for a failure counts as reporting it, so log those that no wait will raise."""
        for save in list(self._saves):
            save.final_state = self.state(save)
            if save.final_state == "failed":
                try:
                    self.handle.wait(save.number)
                except Error as error:
                    save.failure = error.with_traceback(None)
                    if log:
                        is_unreported = self.stats().saves_failed > self._failures_raised
                        _log(f"{self.directory}: {error}", is_unreported)

"""Lightning's checkpoints as torch.save files, and the links and removals that follow them.

The daemon writes the files, in order. Lightning links and removes as soon as a save has returned,
so those steps wait in a queue here, which a thread works off as the saves before them become
durable. A failed save cancels them, until one succeeds that was made after the failure had come.
"""

import collections
import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptd._api.files import FileWriter
from ckptd._api.ticket import Ticket
from ckptd._session import exit_status, pending_paths
from ckptd.adapters.lightning import links, stock_files
from ckptd.adapters.lightning.paths import SecondName
from ckptd.errors import warn

_POLL_S = 0.01
_UNFINISHED = ("accepted", "staged")


@dataclass(eq=False)
class _Step:
    """A save has a ticket, and a link or a removal has an action."""

    places: tuple[str, ...]
    exists: bool  # whether those paths do afterwards
    ticket: Ticket | None = None
    failures_before: int = 0  # that had come when the save was made
    action: Callable[[], None] | None = None
    intent: str | None = None  # of a link


class FileQueue:
    """Every path is canonical."""

    def __init__(self, options: dict[str, Any]) -> None:
        """`options` are a FileWriter's."""
        self._options = options
        self.writer: FileWriter | None = None
        self._steps: collections.deque[_Step] = collections.deque()
        self._queue_lock = threading.RLock()
        self._work_lock = threading.RLock()  # held while steps are taken off the queue
        self._has_thread = False
        self._failures = self._failures_made_good = 0
        self._newest: str | None = None  # the last file that became durable
        self._warnings: list[str] = []
        self._errors: list[Exception] = []  # of links and removals

    @property
    def is_idle(self) -> bool:
        return not self._steps

    def will_exist(self, place: str) -> bool | None:
        """None if nothing is queued for that path."""
        with self._queue_lock:
            return next((s.exists for s in reversed(self._steps) if place in s.places), None)

    def prepare(self, folder: str, state: dict[str, Any], room_bytes: int) -> None:
        self.open(folder).prepare(state, room_bytes)

    def save(
        self,
        checkpoint: Any,
        step: int,
        place: str,
        second: SecondName | None,
        configs: dict[str, bytes],
    ) -> None:
        copy = second.place if second and not second.is_link else None
        places = (place, copy) if copy else (place,)
        for each in filter(None, (place, second and second.place)):
            os.makedirs(os.path.dirname(each), exist_ok=True)
        self._cancel_actions(places)
        writer, failures = self.open(os.path.dirname(place)), self._failures
        ticket = writer.torch_save(checkpoint, place, step, copy, configs)
        self._add(_Step(places, True, ticket, failures))
        if second and second.is_link:
            self.link(place, second.place)
        self._report()

    def link(self, target: str, place: str) -> None:
        intent = links.intend(target, place)
        self._add(_Step((place,), True, action=lambda: links.move(target, place), intent=intent))

    def remove(self, place: str) -> None:
        self._add(_Step((place,), False, action=lambda: self._remove(place)))

    def wait(self) -> None:
        try:
            if self.writer is not None and self.writer.is_open:
                self.writer.wait()
        finally:
            self._work_off()
        self._report()

    def close(self) -> None:
        writer, self.writer = self.writer, None
        try:
            if writer is not None:
                writer.close()
        finally:
            self._work_off(is_final=True)
        self._report()

    def note_crash(self) -> None:
        if self.writer is not None:
            self.writer.note_crash()

    def open(self, folder: str) -> FileWriter:
        if self.writer is None or not self.writer.is_open:
            self.writer = FileWriter(folder, **self._options)
        return self.writer

    def _report(self) -> None:
        """What the thread could not."""
        while self._warnings:
            warn(self._warnings.pop(0))
        if self._errors:
            raise self._errors.pop(0)

    def _cancel_actions(self, places: tuple[str, ...]) -> None:
        """The daemon may write a path anew before the thread has come to its removal."""
        with self._queue_lock:
            stale = [step for step in self._steps if step.action and step.places[0] in places]
        for step in stale:
            with self._work_lock:
                step.action = None

    def _add(self, step: _Step) -> None:
        with self._queue_lock:
            self._steps.append(step)
            if not self._has_thread:
                try:
                    threading.Thread(target=self._follow, name="ckptd-lightning").start()
                    self._has_thread = True
                except RuntimeError:  # Python is exiting, and starts no more threads
                    self.wait()

    def _follow(self) -> None:
        """The thread's life. The process ends only after it."""
        while True:
            time.sleep(_POLL_S)
            if not threading.main_thread().is_alive():
                self._finish()
            self._work_off()
            with self._queue_lock:
                if not self._steps:
                    self._has_thread = False
                    return

    def _finish(self) -> None:
        """The script has ended. Unlike polling, a wait has a timeout."""
        try:
            self.wait()
        except Exception as error:
            exit_status.report(str(error))
            self._work_off(is_final=True)

    def _work_off(self, is_final: bool = False) -> None:
        """Up to the first save that is under way. With `is_final`, that one counts as lost."""
        with self._work_lock, pending_paths.unguarded():
            while self._steps:
                step = self._steps[0]
                if step.ticket is not None:
                    state = step.ticket.state
                    if state in _UNFINISHED and not is_final:
                        return
                    if state == "durable":
                        self._failures_made_good = step.failures_before
                        self._newest = step.places[0]
                    else:
                        self._failures += 1
                elif step.action is not None and self._failures == self._failures_made_good:
                    try:
                        step.action()
                    except Exception as error:
                        self._errors.append(error)
                        self._failures += 1  # a link may still need what is removed next
                if step.intent is not None:
                    links.drop(step.intent)
                with self._queue_lock:
                    self._steps.popleft()

    def _remove(self, place: str) -> None:
        if os.path.isdir(place) and not os.path.islink(place):
            shutil.rmtree(place)
        elif self._holds_last_sound_weights(place):
            self._warnings.append(f"{place} is kept, since the newer {self._newest} has NaN")
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(place)

    def _holds_last_sound_weights(self, place: str) -> bool:
        if self._newest is None or not stock_files.has_nan(self._newest):
            return False
        is_file = os.path.isfile(place) and not os.path.islink(place)
        return is_file and not stock_files.has_nan(place)

"""Work of this process that must wait until a save is durable, and must not hold up training.

A thread does it, in the order of the saves, and drops the work of a save that failed. A call that
has waited for a save does what is due by then, and raises a failure of that work.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from ckptd._session import pending_paths

_POLL_S = 0.02


class FollowUps:
    def __init__(self) -> None:
        self._queue: deque[tuple[Callable[[], str], Callable[[], None]]] = deque()
        self._working = threading.RLock()
        self._failures: list[Exception] = []
        self._has_thread = False
        self._thread_lock = threading.Lock()

    def add(self, state: Callable[[], str], work: Callable[[], None]) -> None:
        """`state` gives the save's. `work` must not call the run, whose lock may be held."""
        with self._thread_lock:
            self._queue.append((state, work))
            if not self._has_thread:
                threading.Thread(target=self._serve, daemon=True).start()
                self._has_thread = True

    def _serve(self) -> None:
        while True:
            time.sleep(_POLL_S)
            self._do_due()
            with self._thread_lock:
                if not self._queue:
                    self._has_thread = False
                    return

    def _do_due(self) -> None:
        with self._working, pending_paths.unguarded():
            while self._queue and (state := self._queue[0][0]()) not in ("accepted", "staged"):
                _, work = self._queue.popleft()
                try:
                    if state == "durable":
                        work()
                except Exception as error:
                    self._failures.append(error)

    def raise_failure(self) -> None:
        """The first since this was last called. It never waits."""
        if failures := self._failures.copy():
            del self._failures[: len(failures)]
            raise failures[0]

    def finish_due(self) -> None:
        self._do_due()
        self.raise_failure()

    def close(self) -> None:
        """Does what is due, and drops the rest."""
        with self._working:
            self._do_due()
            self._queue.clear()

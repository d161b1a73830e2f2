"""A capture from its beginning to its end. docs/how-to/stock-files.md is the manual."""

import os
import threading
from collections.abc import Callable

from ckptd import _plugins
from ckptd._session.session import Run, Save
from ckptd._session.validation import Extras, Options
from ckptd._state import gc_pause
from ckptd._state.stock_file import StockFile
from ckptd.errors import InvalidError

_local = threading.local()


def current() -> "Capture | None":
    """The innermost one that this thread has open."""
    capture: Capture | None = getattr(_local, "capture", None)
    return capture if capture is not None and capture.run.is_open else None


def watch_stock_calls() -> None:
    """The first call takes a while, since it looks through every module."""
    _plugins.STOCK_CALLS.install()
    _plugins.NAMING_CALLS.install()


class Capture:
    """Making one begins it, and `end` or `abandon` must follow on the same thread."""

    def __init__(self, run: Run, step: int, timeout_s: float) -> None:
        self.run = run
        self.folder = run.fenced(lambda: run.handle.capture_begin(step))
        self.step = step
        self.options: Options = {}  # of its save, such as "name"; the code inside may add to them
        self.on_accepted: Callable[[Save], None] | None = None  # called under the run's lock
        # By a file's path in the folder. None gives the default, and "" has it written as usual.
        self.key_of: Callable[[str], str | None] = lambda _: None
        self.staged_names: set[str] = set()  # of the tensors so far, as their files have them
        self._timeout_s = timeout_s
        self._outer, _local.capture = current(), self

    def stage(self, path: str, describe: Callable[[float], StockFile | None]) -> Save | None:
        """None if the path lies elsewhere, or `describe` gives None. That takes the timeout."""
        real = os.path.realpath(path)
        if not real.startswith(os.path.join(self.folder, "")):
            return self._outer.stage(path, describe) if self._outer is not None else None
        if not os.path.isdir(os.path.dirname(real)):
            return None  # the stock call words the error
        inner = real[len(self.folder) + 1 :]
        target: Options = {"path": os.fsencode(inner)}
        if (key := self.key_of(inner)) == "":
            return None
        if key is not None:
            target["key"] = key.encode()
        with gc_pause.paused():
            file = describe(self._timeout_s)
            if file is None:
                return None
            self.staged_names.update(row[0] for row in file.table.rows)
            return self.run.save_file(file, target, self._timeout_s, [real], self.folder)

    def is_empty(self) -> bool:
        return not any(files for _, _, files in os.walk(self.folder))

    def end(self, extras: Extras, is_alone: bool) -> Save:
        """With several ranks, only the commit can tell whether any of them has written a file."""
        if is_alone and self.is_empty():
            error = InvalidError(
                "the capture ended with no file in its folder, so nothing was saved. Write into "
                f"{self.folder}, the folder that `capture` yields; the code inside may have "
                "chosen another"
            )
            self.abandon(error)
            raise error
        _local.capture = self._outer

        def work() -> Save:
            save = self.run.end_capture(extras, self.on_accepted)
            self.run.follow_ups.raise_failure()
            return save

        return self.run.fenced(work)

    def abandon(self, cause: BaseException) -> None:
        _local.capture = self._outer
        self.run.exclusive(lambda: self.run.abandon_capture(cause), if_closed=lambda: None)

"""Saving single files in the stock formats. docs/how-to/stock-files.md is the manual."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

from ckptd import _native, _plugins
from ckptd._api.ticket import Ticket
from ckptd._session import capture, pending_paths, shutdown, validation
from ckptd._session.session import ALL_SAVES, Run, Stats
from ckptd._state import gc_pause, stock_file
from ckptd._state.stock_file import StockFile
from ckptd.errors import WaitTimeoutError

_Describe = Callable[[float], StockFile]

# The folder in which a daemon writes a lone file, and the lock that it holds there meanwhile.
_WORK_PREFIX, _WORK_LOCK = ".ckptd-work-", ".live"
_MOST_FILES_AWAITED = 3  # a job that died had two slots, and a live one may never pause
_POLL_S = 0.05


def _torch_zip(obj: Any, side_files: Mapping[str, bytes] | None = None) -> _Describe:
    def describe(timeout_s: float) -> StockFile:
        file: StockFile = _plugins.TORCH_ZIP.load("torch").split(obj, timeout_s)
        for name, data in (side_files or {}).items():
            file.table.add_opaque(f"{stock_file.MEMBER_PREFIX}files/{name}", data)
        return file

    return describe


def _real(path: validation.Path, follows_link: bool) -> str:
    """A URL is left for the library to refuse."""
    text = os.fsdecode(validation.path(path))
    if "://" in text or text.endswith("/"):
        return text
    folder, name = os.path.split(text)
    return os.path.realpath(text) if follows_link else os.path.join(os.path.realpath(folder), name)


class FileWriter:
    """Writes lone files, in order, through one pair of slots. Monitors list it as `folder`/*."""

    def __init__(
        self,
        folder: str,
        *,
        on_busy: Literal["wait", "skip"] = "wait",
        on_error: Literal["raise", "warn"] = "raise",
        timeout: float = 300,
    ) -> None:
        title = os.path.join(folder, "*")
        options = validation.handle_options(on_busy, on_error, timeout)
        self._timeout_s = validation.timeout_ms(timeout) / 1000
        _plugins.preload()
        capture.watch_stock_calls()
        self._run = Run(_native.open_files(os.fsencode(title), options), title, os.getpid())
        shutdown.register(self, self._run)

    @property
    def is_open(self) -> bool:
        """False once it is closed, and in any process but the one that opened it."""
        return self._run.is_open

    @property
    def stats(self) -> Stats:
        return self._run.stats()

    def prepare(self, obj: Any, extra_bytes: int = 0) -> None:
        """Warm the slots for a `torch_save` of this, once it has grown by so much."""
        rows = _torch_zip(obj)(self._timeout_s).table.rows
        self._run.fenced(lambda: self._run.handle.prepare(rows, extra_bytes))

    def torch_save(
        self,
        obj: Any,
        path: validation.Path,
        step: int = 0,
        second_path: str | None = None,
        side_files: Mapping[str, bytes] | None = None,
    ) -> Ticket:
        """These paths are replaced even if they are links. The second gets a copy of the file.

        Side files become members that only export reads.
        """
        paths = [
            _real(each, follows_link=False) for each in (path, second_path) if each is not None
        ]
        return self.write(_torch_zip(obj, side_files), paths, validation.step(step))

    def write(self, describe: _Describe, paths: list[str], step: int = 0) -> Ticket:
        target: validation.Options = {"step": step, "began_ns": time.monotonic_ns()}
        target |= zip(("path", "second_path"), map(os.fsencode, paths), strict=False)
        capture.watch_stock_calls()  # torch may have been imported since
        with gc_pause.paused():
            file = describe(self._timeout_s)
            save = self._run.save_file(file, target, self._timeout_s, paths, None)
        return Ticket(self, self._run, save, None, paths[0])

    def wait(self) -> None:
        """Return once every file is durable. Raises a failure that was not reported before."""
        self._run.fenced(lambda: self._run.handle.wait(ALL_SAVES))

    def note_crash(self) -> None:
        """Monitors are told, when it closes, that the training crashed."""
        self._run.has_crashed = True

    def close(self) -> None:
        self._run.close()

    def close_after(self, cause: BaseException) -> None:
        """`close` while `cause` is being raised. A failure is logged, and fails the exit."""
        self._run.close_after(cause)


def _drafts(folder: str) -> dict[str, list[int]]:
    """The files that a daemon is writing there, each with numbers that change as it goes on."""
    found = {}
    with contextlib.suppress(OSError), pending_paths.unguarded():
        for name in [each for each in os.listdir(folder) if each.startswith(_WORK_PREFIX)]:
            work = os.path.join(folder, name)
            with contextlib.suppress(OSError), open(os.path.join(work, _WORK_LOCK), "rb") as lock:
                if not lock.read(1):
                    continue  # it is signed once it is locked, and a look before that could fail it
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    found[name] = [each.stat().st_mtime_ns for each in list(os.scandir(work))]
    return found


def await_other_writers(folder: str, timeout_s: float) -> None:
    """Let the files that are being written in `folder` appear, such as those of a killed job."""
    for _ in range(_MOST_FILES_AWAITED):
        awaited, deadline = _drafts(folder), time.monotonic() + timeout_s
        if not awaited:
            return
        while awaited:
            time.sleep(_POLL_S)
            left = {name: marks for name, marks in _drafts(folder).items() if name in awaited}
            if left != awaited:
                awaited, deadline = left, time.monotonic() + timeout_s
            elif time.monotonic() > deadline:
                raise WaitTimeoutError(
                    f"waited {timeout_s:g} s without progress for a daemon to finish the file in "
                    f"{os.path.join(folder, min(awaited))}; see `ckptctl status` on its node"
                )


_writers: dict[int, FileWriter] = {}  # by process
_locks: dict[int, threading.RLock] = {}


def _write(describe: _Describe, path: validation.Path) -> Ticket:
    real, pid = _real(path, follows_link=True), os.getpid()
    if (current := capture.current()) is not None and (save := current.stage(real, describe)):
        return Ticket(current, current.run, save, None, real)
    with _locks.setdefault(pid, threading.RLock()):
        if pid not in _writers or not _writers[pid].is_open:
            _writers[pid] = FileWriter(os.path.dirname(real))
    return _writers[pid].write(describe, [real])


def torch_save(obj: Any, path: validation.Path) -> Ticket:
    """`torch.save`, but it returns once the tensors are copied. The file then appears whole.

    Until it does, whatever this process does to that path waits. If an earlier file failed and
    nothing has reported that yet, this one is accepted and then raises that failure.
    """
    return _write(_torch_zip(obj), path)


def save_safetensors(
    tensors: Mapping[str, Any], path: validation.Path, metadata: Mapping[str, str] | None = None
) -> Ticket:
    """As `torch_save`, in place of safetensors' `save_file`. It takes torch's or NumPy's arrays."""
    return _write(lambda timeout_s: stock_file.safetensors(tensors, metadata, timeout_s), path)

"""Saving single files in the stock formats. docs/how-to/stock-files.md is the manual."""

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

_Describe = Callable[[float], StockFile]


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


_writers: dict[int, FileWriter] = {}  # by process
_locks: dict[int, threading.RLock] = {}


def _write(describe: _Describe, path: validation.Path) -> Ticket:
    real, pid = _real(path, follows_link=True), os.getpid()
    if (current := capture.current()) is not None and (save := current.stage(real, describe)):
        return Ticket(current, current.run, save, None, real)
    with _locks.setdefault(pid, threading.RLock()):
        if pid not in _writers or not _writers[pid].is_open:
            _writers[pid] = FileWriter(os.path.dirname(real))
    ticket = _writers[pid].write(describe, [real])
    pending_paths.watch_stat(real)
    return ticket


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

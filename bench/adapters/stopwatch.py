"""Times the saves of a training loop, and keeps each clear of the next."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.harness import system


class Stopwatch:
    """For a loop that saves below `folder` after each of `saves` steps."""

    def __init__(self, folder: Path, saves: int) -> None:
        self.folder, self.saves = folder, saves
        self.figures: dict[str, list[float]] = {}
        self._started_s: float | None = None
        self._resting_bytes = 0

    def start(self) -> None:
        os.sync()
        system.trim_heap()
        system.reset_peak_memory()
        self._resting_bytes = system.own_bytes("VmRSS")
        self._started_s = time.perf_counter()

    def stop(self, wait: Callable[[], object] | None) -> None:
        """Call it when training could go on. Without `wait`, it syncs and deletes the files."""
        if self._started_s is None:
            return
        stall_s = time.perf_counter() - self._started_s
        if wait is None:
            system.sync(*self.folder.rglob("*"), self.folder)
        else:
            wait()
        found = {
            "stall_s": stall_s,
            "durable_s": time.perf_counter() - self._started_s,
            "peak_bytes": system.own_bytes("VmHWM") - self._resting_bytes,
            "slot_bytes": system.own_bytes("RssShmem"),
        }
        for figure, value in (found if self.figures else {"first_stall_s": stall_s}).items():
            self.figures.setdefault(figure, []).append(value)
        self._started_s = None
        if wait is None:
            shutil.rmtree(self.folder)
            self.folder.mkdir()
        system.wait_until_idle([os.getpid(), *filter(None, [system.daemon_pid()])])

    @contextmanager
    def timing(self, wait: Callable[[], object] | None) -> Iterator[None]:
        self.start()
        yield
        self.stop(wait)

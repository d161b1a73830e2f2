"""A process for each contender, so that none inherits another's warm memory, threads or imports."""

import gc
import multiprocessing
import os
import resource
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from . import system
from .contenders import CONTENDERS, Contender
from .workload import Layout

SAMPLE_INTERVAL_S = 0.01
TIMEOUT_S = 600
TRAINER_MEMORY = ("RssAnon", "RssShmem")  # slots and staging buffers count; the page cache not
HELPER_MEMORY = ("RssAnon", "RssFile")  # what it shares with the trainer is counted there


class BenchError(Exception):
    """The benchmark cannot go on."""


def timed_save(contender: Contender, step: int) -> tuple[float, float]:
    """Seconds from the call until training could go on, and until the save is durable."""
    start = time.perf_counter()
    contender.save(step)
    returned = time.perf_counter()
    contender.wait(step)
    return returned - start, time.perf_counter() - start


def timed_restore(contender: Contender, step: int) -> float:
    start = time.perf_counter()
    contender.restore(step)
    return time.perf_counter() - start


def _serve(connection: Connection, name: str, root: Path, layout: Layout) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent closes us in good order
    os.dup2(2, 1)  # standard output is the report's
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # DCP: one per tensor
    memory, state = layout.map()
    contender = CONTENDERS[name](root, state, memory)
    gc.collect()
    gc.freeze()  # a full collection after importing torch would pass for a stall
    try:
        while True:
            action, arguments = connection.recv()
            try:
                if isinstance(action, str):
                    connection.send((getattr(contender, action)(*arguments), None))
                else:
                    connection.send((action(contender, *arguments), None))
            except Exception:
                connection.send((None, traceback.format_exc()))
    except (EOFError, ConnectionError):
        pass
    finally:
        contender.close()


class Worker:
    """The parent's end. It watches memory from outside, where the contender's GIL is no matter."""

    def __init__(self, name: str, root: Path, layout: Layout) -> None:
        self.name = name
        self.kind = CONTENDERS[name]
        self.helpers: list[int] = []
        self.trainer_peak_bytes = 0
        self.helper_peak_bytes = 0
        root.mkdir()
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, name, root, layout))
        self._process.start()
        far_end.close()
        assert self._process.pid is not None
        self.pid = self._process.pid

    def call(self, action: str | Callable[..., Any], *arguments: Any, watch: bool = False) -> Any:
        """Runs one of the contender's methods, or a function of the contender, in its process."""
        deadline = time.monotonic() + TIMEOUT_S
        try:
            self._connection.send((action, arguments))
            while not self._connection.poll(SAMPLE_INTERVAL_S if watch else 1):
                if time.monotonic() > deadline:
                    raise BenchError(f"{self.name} gave no answer in {TIMEOUT_S} s")
                if watch:
                    self.sample_memory()
            result, failure = self._connection.recv()
        except (EOFError, OSError) as error:
            raise BenchError(f"a process of {self.name} has died") from error
        if failure is not None:
            raise BenchError(f"{self.name} failed:\n{failure}")
        return result

    def trainer_bytes(self) -> int:
        return system.resident_bytes([self.pid], TRAINER_MEMORY)

    def sample_memory(self) -> None:
        helper_bytes = system.resident_bytes(self.helpers, HELPER_MEMORY)
        self.helper_peak_bytes = max(self.helper_peak_bytes, helper_bytes)
        self.trainer_peak_bytes = max(self.trainer_peak_bytes, self.trainer_bytes())

    def settle(self) -> None:
        self.helpers = self.call("helper_pids")
        system.wait_until_idle([os.getpid(), self.pid, *self.helpers])

    def close(self) -> None:
        self._connection.close()
        self._process.join(60)
        self._process.kill()
        self._process.join()

"""A process for each contender, so that none inherits another's warm memory or threads."""

import gc
import os
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from bench.contenders.registry import CONTENDERS
from bench.contenders.standard import Contender
from bench.harness import processes, system
from bench.harness.workload import Layout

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
    contender.fence()
    returned = time.perf_counter()
    contender.wait(step)
    return returned - start, time.perf_counter() - start


def timed_prepare(contender: Contender) -> float | None:
    start = time.perf_counter()
    return time.perf_counter() - start if contender.prepare() else None


def timed_burst(contender: Contender, steps: range) -> tuple[float, float]:
    """Per save, the seconds for which training stood, and until all the saves are durable."""
    start, stall_s = time.perf_counter(), 0.0
    for step in steps:
        torch._foreach_mul_(list(contender.state.values()), 0.999)
        called = time.perf_counter()
        contender.save(step)
        contender.fence()
        stall_s += time.perf_counter() - called
    for step in steps:
        contender.wait(step)
    return stall_s / len(steps), (time.perf_counter() - start) / len(steps)


def timed_restore(contender: Contender, step: int) -> float:
    start = time.perf_counter()
    contender.restore(step)
    return time.perf_counter() - start


def _serve(connection: Connection, name: str, root: Path, layout: Layout, socket: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent closes us in good order
    processes.set_up(socket)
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
        self.root = root
        self.kind = CONTENDERS[name]
        self.helpers: list[int] = []
        self.trainer_peak_bytes = 0
        self.helper_peak_bytes = 0
        root.mkdir()
        context = processes.forking_context()
        self._connection, far_end = context.Pipe()
        arguments = (far_end, name, root, layout, os.environ["CKPTD_SOCKET"])
        self._process = context.Process(target=_serve, args=arguments)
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

    def hang_up(self) -> None:
        self._connection.close()

    def close(self) -> None:
        self.hang_up()
        self._process.join(60)
        self._process.kill()
        self._process.join()

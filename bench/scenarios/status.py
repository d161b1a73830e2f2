"""How long `status` takes while 16 trainers save flat out, beside 200 idle connections."""

import contextlib
import json
import math
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

from bench.harness import system
from bench.harness.results import MIB, Samples, Scenario, target
from bench.harness.worker import BenchError

TRAINERS = 16
IDLE_CONNECTIONS = 200
STATE_BYTES = 64 * MIB
REQUESTS = 2000
PAUSE_S = 0.003
PATIENCE_S = 120
LIMIT_MS = 10


def _connect() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["CKPTD_SOCKET"])
    connection.settimeout(PATIENCE_S)
    return connection


def _ask() -> tuple[float, Any]:
    """As a monitor does it: from connecting to the reply's last byte."""
    began = time.perf_counter()
    with _connect() as connection, connection.makefile("rb", 1 << 16) as replies:
        connection.sendall(b'{"op":"status"}\n')
        line = replies.readline()
        return time.perf_counter() - began, json.loads(line)


def _sample(count: int) -> tuple[list[float], float]:
    """Also returns the daemon's bytes per second. Only replies that show a save under way count."""
    times: list[float] = []
    first = status = _ask()[1]
    deadline = time.monotonic() + PATIENCE_S
    while len(times) < count:
        time.sleep(PAUSE_S)
        seconds, status = _ask()
        runs = status["runs"]
        if len(runs) != TRAINERS or status["connections"] <= IDLE_CONNECTIONS + TRAINERS:
            raise BenchError(f"{len(runs)} runs and {status['connections']} connections are left")
        if time.monotonic() > deadline:
            raise BenchError(f"only {len(times)} replies showed a save under way")
        if any(run["writing"] for run in runs):
            times.append(seconds)
    written_bytes, elapsed_ms = (status[key] - first[key] for key in ("written_bytes", "uptime_ms"))
    return times, 1000 * written_bytes / elapsed_ms


def _start_trainer(run: Path, size_bytes: int) -> "subprocess.Popen[bytes]":
    script = Path(__file__).with_name("status_trainer.py")
    command = [sys.executable, "-W", "ignore", str(script), str(run), str(size_bytes)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def measure(root: Path, scale: float) -> Scenario:
    size_bytes = max(MIB, round(STATE_BYTES * scale))
    with contextlib.ExitStack() as stack:
        stack.callback(system.end_daemon)
        trainers = [_start_trainer(root / f"status-{i}", size_bytes) for i in range(TRAINERS)]
        for trainer in trainers:
            stack.enter_context(trainer)
        for trainer in trainers:
            assert trainer.stdin is not None
            stack.callback(trainer.stdin.close)
        if not all(each.stdout and each.stdout.readline() == b"ready\n" for each in trainers):
            raise BenchError("a trainer did not start")
        for _ in range(IDLE_CONNECTIONS):
            stack.enter_context(_connect())
        times, rate = _sample(max(100, round(REQUESTS * scale)))
    if any(trainer.returncode for trainer in trainers):
        raise BenchError("a trainer failed")
    p99 = sorted(times)[math.ceil(0.99 * len(times)) - 1]
    samples: Samples = {
        name: {"status_s": [value]}
        for name, value in (
            ("median", median(times)),
            ("99th percentile", p99),
            ("worst", max(times)),
        )
    }
    return Scenario(
        f"{len(times):,} requests for status, each on a new connection, while {TRAINERS} trainers "
        f"save {size_bytes / MIB:.0f} MiB each without pause ({rate / MIB:.0f} MiB/s in all) and "
        f"{IDLE_CONNECTIONS} connections idle.",
        samples,
        [target("status, 99th percentile, ms", 1000 * p99, LIMIT_MS)],
    )

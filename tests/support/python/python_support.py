"""Helpers for the Python package's tests.

torch is imported late, since xdist's controller imports this file before it starts any worker.
"""

import contextlib
import dataclasses
import json
import os
import socket
import struct
import subprocess
import sys
import textwrap
import time
from argparse import Namespace
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

ROOT = Path(__file__).parents[3]


def daemon_status(path):
    """The reply to `status`, with the daemon's pid; None if nothing listens."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        try:
            connection.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        connection.sendall(b'{"op":"status"}\n')
        return json.loads(connection.makefile().readline())


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def find_below(folder, suffix):
    """Unlike pathlib's globs, it bears with folders that the daemon removes meanwhile."""
    return [
        Path(parent, name)
        for parent, folders, files in os.walk(folder)
        for name in (*folders, *files)
        if name.endswith(suffix)
    ]


def how_runs_ended(path):
    """As monitors see it, once no run is open."""
    wait_until(lambda: not daemon_status(path)["runs"])
    return [run["ended"] for run in daemon_status(path)["ended"]]


def end_process(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        process.kill()
        # Its socket stays open until the last thread has gone.
        wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)


def run_python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def damage(run, step):
    """Flips a byte in the middle of that step's largest pack, and returns the pack."""
    names = (f"*-step-{step}", f"step-{step}", f"checkpoint-{step}")
    packs = [pack for name in names for pack in run.glob(f"{name}/*.pack")]
    pack = max(packs, key=lambda path: path.stat().st_size)
    data = bytearray(pack.read_bytes())
    data[len(data) // 2] ^= 0xFF
    pack.write_bytes(data)
    return pack


def bits(tensor):
    import torch

    dense = tensor.detach().resolve_conj().resolve_neg()
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    dense = dense.view(integers.get(dense.element_size(), dense.dtype))
    dense = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense)
    return dense.flatten().view(torch.uint8) if dense.numel() else torch.empty(0)


def assert_same(actual, expected):
    """Equal in type, order and bits."""
    import torch

    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.requires_grad == expected.requires_grad
        assert torch.equal(bits(actual), bits(expected))
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.hasobject:
            assert_same(actual.tolist(), expected.tolist())
        else:
            assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, Namespace | SimpleNamespace) or dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, set | frozenset):
        assert actual == expected
        members = {member: member for member in actual}
        for member in expected:
            assert_same(members[member], member)
    elif isinstance(expected, complex):
        assert_same((actual.real, actual.imag), (expected.real, expected.imag))
    elif isinstance(expected, deque):
        assert_same((actual.maxlen, *actual), (expected.maxlen, *expected))
    elif isinstance(expected, dict):
        assert getattr(actual, "default_factory", 0) is getattr(expected, "default_factory", 0)
        assert_same(list(actual.items()), list(expected.items()))
        assert_same(getattr(actual, "_metadata", None), getattr(expected, "_metadata", None))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected)
    else:
        assert actual == expected


class Box:
    """The smallest object with a state."""

    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

"""Helpers for the Python package's tests."""

import contextlib
import json
import socket
import struct
import subprocess
import sys
import textwrap
import time

import psutil
import torch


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


def end_process(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        process.kill()
        wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE)


def run_python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def damage(run, step):
    """Flips a byte in the middle of that step's largest pack, and returns the pack."""
    pack = max(run.glob(f"*-step-{step}/*.pack"), key=lambda path: path.stat().st_size)
    data = bytearray(pack.read_bytes())
    data[len(data) // 2] ^= 0xFF
    pack.write_bytes(data)
    return pack


def bits(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype)
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        dense = tensor.detach()
    else:
        dense.copy_(tensor.detach())
    return dense.flatten().view(torch.uint8) if dense.numel() else torch.empty(0)


def assert_same(actual, expected):
    """Equal in type, order and bits."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.requires_grad == expected.requires_grad
        assert torch.equal(bits(actual), bits(expected))
    elif isinstance(expected, dict):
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

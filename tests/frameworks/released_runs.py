"""Runs that release 0.1.0 writes, in a process and with a daemon of their own."""

import tempfile
from pathlib import Path

from python_support import daemon_status, end_process

TESTS = Path(__file__).parents[1]


def write_with(release, code, folder):
    """`code` gets the folder as its argument, and may import from `frameworks`."""
    paths = f"{release.site}:{TESTS}"
    with tempfile.TemporaryDirectory(prefix="ckptd-") as short:
        socket = Path(short, "socket")
        try:
            done = release.python(code, folder, CKPTD_SOCKET=socket, PYTHONPATH=paths)
        finally:
            if status := daemon_status(socket):
                end_process(status["pid"])
    assert done.returncode == 0, done.stderr

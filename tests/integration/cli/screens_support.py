"""Daemons of a node of the test's own, and stand-ins for those that misbehave."""

import contextlib
import json
import signal
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
from service_support import HIDE_PRIVATE_DAEMONS, ask, eventually, with_own_mounts

HOSTILE = 'é"\\\x1b[2J\n\x9b\u202e'

# The folder becomes /run/ckptd.
ONLY_THIS_NODE = f"""
    mount -t tmpfs none /run
    mkdir /run/ckptd
    mount --bind "$1" /run/ckptd
    {HIDE_PRIVATE_DAEMONS}
    shift
    exec ckptctl "$@"
"""


class Node:
    def __init__(self, stack):
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def path(self, name="main"):
        return self.folder / f"{name}.sock"

    def start(self, name="main"):
        command = ["ckptd", "--socket", self.path(name)]
        process = self.stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        self.stack.callback(process.kill)

        def answers():
            with contextlib.suppress(OSError):
                return ask(self.path(name), "status")

        eventually(answers)
        return process

    def listen(self, name):
        """With no lock beside it, such a socket passes for systemd's."""
        listener = self.stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(self.path(name)))
        listener.listen()
        return listener

    def imitate(self, name, reply):
        listener = self.listen(name)
        Path(f"{self.path(name)}.lock").touch()
        line = reply if isinstance(reply, bytes) else json.dumps(reply).encode()

        def serve():
            with contextlib.suppress(OSError):
                while True:
                    with listener.accept()[0] as peer:
                        peer.recv(4096)
                        peer.sendall(line + b"\n")

        server = threading.Thread(target=serve)
        server.start()
        self.stack.callback(server.join)
        self.stack.callback(listener.shutdown, socket.SHUT_RDWR)

    def ask_all(self, *arguments, status=0):
        command = with_own_mounts(ONLY_THIS_NODE, self.folder, *arguments, "--all")
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == status, done.stdout + done.stderr
        assert (done.stdout + done.stderr).replace("\n", "").isprintable()
        return done.stdout, done.stderr


@contextlib.contextmanager
def own_node():
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        node = Node(stack)
        patch.setenv("CKPTD_SOCKET", str(node.path()))
        patch.setenv("CKPTD_AUTOSTART", "0")
        patch.setenv("LC_ALL", "C.UTF-8")
        patch.setenv("TERM", "xterm")
        patch.delenv("NO_COLOR", raising=False)
        yield node


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: ") T " in Path(f"/proc/{process.pid}/stat").read_text())
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def busy_status(*runs):
    """A reply that holds saves still in the middle of their writing."""
    writing = {"step": 20, "done_bytes": 3 << 20, "total_bytes": 10 << 20, "elapsed_ms": 1000}
    common = {"rank": 0, "ranks": 1, "last_durable_step": 10, "writing": writing}
    return {"ok": True, "pid": 1, "ended": [], "runs": [common | run for run in runs]}

"""A stand-in for systemd that owns the sockets, and what its tests share."""

import contextlib
import json
import os
import select
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import ckptd

# For with_own_mounts, once /run is a fresh one: hides every daemon's folder in /tmp. The rest
# stays, since the programs may be there. It takes only names, as other tests' files come and go.
HIDE_PRIVATE_DAEMONS = """
    mkdir /run/tmp
    mount --rbind /tmp /run/tmp
    mount -t tmpfs none /tmp
    (GLOBIGNORE='/run/tmp/ckptd-[0-9]*'; ln -s -t /tmp /run/tmp/*)
"""


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def state_of(step, size=1000):
    return {"values": np.random.default_rng(step).integers(0, 256, size, dtype=np.uint8)}


def assert_holds(run, step, size=1000):
    assert np.array_equal(ckptd.load(run, step)["values"], state_of(step, size)["values"])


def ask(path, op):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(30)
        client.connect(str(path))
        client.sendall(json.dumps({"op": op}).encode() + b"\n")
        return json.loads(client.makefile("rb").readline())


def give_away(path):
    try:
        os.chown(path, os.geteuid() + 1, -1)
    except OSError:
        pytest.skip("this user cannot give a file to another")


def with_own_mounts(script, *arguments):
    """A command that runs a shell script in a mount namespace of its own."""
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    return [*unshare, "bash", "-euc", script, "script", *map(str, arguments)]


class Manager:
    def __init__(self, stack):
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.path = self.folder / "s"
        self.monitor = self.folder / "s.d/monitor"
        self.log = self.folder / "stderr"
        self.notices = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self.notices.bind(str(self.folder / "notify"))

    def listen(self):
        self.listener = self.stack.enter_context(socket.socket(socket.AF_UNIX))
        self.listener.bind(str(self.path))
        self.listener.listen()

    def start(self, *command, stdin=None, stderr=None, **variables):
        environment = {**os.environ, "NOTIFY_SOCKET": self.notices.getsockname(), **variables}
        with self.log.open("ab") as log:
            process = subprocess.Popen(command, stdin=stdin, stderr=stderr or log, env=environment)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def activate(self, passed=None, **variables):
        script = "LISTEN_PID=$$ LISTEN_FDS=1 exec ckptd 3<&0 </dev/null"
        return self.start("sh", "-c", script, stdin=passed or self.listener, **variables)

    def hear(self, start):
        """Reads notices up to one that starts so, and returns them all."""
        heard = []
        deadline = time.monotonic() + 30
        self.notices.settimeout(30)
        while not (heard and heard[-1].startswith(start)):
            assert time.monotonic() < deadline, heard
            heard.append(self.notices.recv(4096).decode())
        return heard

    def forget(self):
        """Drops the notices that have come so far."""
        while select.select([self.notices], [], [], 0)[0]:
            self.notices.recv(4096)


@contextlib.contextmanager
def managing():
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        manager = Manager(stack)
        patch.setenv("CKPTD_SOCKET", str(manager.path))
        patch.setenv("CKPTD_AUTOSTART", "0")
        yield manager

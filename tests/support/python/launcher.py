"""Runs training scripts in processes that the zygote forks, which saves importing for each."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from python_support import wait_until

_LONGEST_JOB_S = 240
_ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


class Zygote:
    def __init__(self, modules):
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", "zygote", *modules],
            env=os.environ | _ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        assert reply, "the zygote has ended; its error is on standard error"
        return json.loads(reply)

    def close(self):
        self._process.kill()
        self._process.communicate()


def _reserve_port():
    """Bound but not listening: rank 0 can take the port, and the kernel gives it to no other."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def _places(ranks, port):
    """The variables that torchrun would give each rank."""
    if ranks is None:
        return [{}]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    common |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(ranks))
    return [common | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]


class Job:
    """A script's ranks. As under torchrun, the others are killed once one has failed."""

    SIGNAL_AFTER_FAILURE = signal.SIGKILL

    def __init__(self, zygote, folder, command, ranks, env, moment, victim=None):
        self._zygote = zygote
        self._port_holder = _reserve_port()
        places = _places(ranks, self._port_holder.getsockname()[1])
        # One for each rank: in a shared file their lines would cut into each other.
        logs = Path(tempfile.mkdtemp(prefix="logs-", dir=folder))
        self._logs = [logs / str(rank) for rank in range(len(places))]
        for log in self._logs:
            log.touch()
        if moment and victim is None:
            victim = int(1000 * moment.fraction) % len(places)
        self.pids = [
            zygote.ask(
                command=[str(part) for part in command],
                environment=os.environ | _ENVIRONMENT | place | env,
                folder=str(folder),
                log=str(self._logs[rank]),
                moment=moment if rank == victim else None,
            )
            for rank, place in enumerate(places)
        ]
        self._codes = {}  # by pid, in the order in which they ended
        self._has_failed = False

    def _reap(self):
        for pid in self.pids:
            if pid not in self._codes and (code := self._zygote.ask(poll=pid)) is not None:
                self._codes[pid] = code
        return len(self._codes) == len(self.pids)

    def signal(self, number):
        for pid in self.pids:
            if pid not in self._codes:
                os.kill(pid, number)

    @property
    def returncode(self):
        """None while a rank runs; then that of the first to fail, or 0."""
        if self._reap():
            return next(filter(None, self._codes.values()), 0)
        if any(self._codes.values()) and not self._has_failed:
            self._has_failed = True
            self.signal(self.SIGNAL_AFTER_FAILURE)
        return None

    @property
    def output(self):
        """All that rank 0 has printed, then rank 1, and so on."""
        return "".join(log.read_text(errors="replace") for log in self._logs)

    def wait(self, check=True):
        try:
            wait_until(lambda: self.returncode is not None, _LONGEST_JOB_S)
        except AssertionError:
            raise AssertionError(f"the job did not end:\n{self.output}") from None
        assert not check or self.returncode == 0, self.output
        return self

    def end(self):
        self.signal(signal.SIGKILL)
        wait_until(self._reap)
        self._port_holder.close()

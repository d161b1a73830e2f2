"""Runs scenarios on several ranks. Starting is slow, so one launch runs many."""

import contextlib
import datetime
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import launcher
import psutil
import torch
import torch.distributed as dist
from python_support import daemon_status, end_process

_LONGEST_JOB_S = 280


def record(folder, name, value, failure=None):
    """Leaves this rank's result for a job's `results`, as a scenario that never returns must."""
    path = folder / "results" / f"{name}.{dist.get_rank()}-of-{dist.get_world_size()}"
    torch.save((value, failure), path)


def serve(scenarios):
    """The main function of a rank. Each scenario is given the cluster's folder."""
    folder, sockets, nodes, *names = sys.argv[1:]
    node = int(os.environ["RANK"]) * int(nodes) // int(os.environ["WORLD_SIZE"])
    os.environ["CKPTD_SOCKET"] = f"{sockets}/{node}"
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    for name in names:
        try:
            record(Path(folder), name, scenarios[name](Path(folder)))
        except Exception:
            traceback.print_exc()
            record(Path(folder), name, None, traceback.format_exc())
        dist.barrier()
    dist.destroy_process_group()


class _Results:
    """For a job with `output`, `_folder` and `_ranks`."""

    def results(self, name):
        """What the scenario returned, by rank."""
        values = []
        for rank in range(self._ranks):
            path = self._folder / "results" / f"{name}.{rank}-of-{self._ranks}"
            assert path.exists(), f"rank {rank} did not finish {name}:\n{self.output}"
            value, failure = torch.load(path, weights_only=False)
            assert failure is None, f"on rank {rank}: {failure}"
            values.append(value)
        return values


class ForkedJob(_Results, launcher.Job):
    """Ranks that a zygote forks."""

    SIGNAL_AFTER_FAILURE = signal.SIGTERM  # torchrun's

    def __init__(self, zygote, command, folder, ranks):
        self._folder, self._ranks = folder, ranks
        super().__init__(zygote, folder, command, ranks, {"CKPTD_AUTOSTART": "1"}, None)


class TorchrunJob(_Results):
    def __init__(self, command, environment, folder, ranks):
        self._folder, self._ranks = folder, ranks
        descriptor, self._log = tempfile.mkstemp(".log", dir=folder)
        with open(descriptor, "w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    @property
    def returncode(self):
        return self.process.poll()

    @property
    def output(self):
        return Path(self._log).read_text()

    def wait(self, check=True):
        self.process.wait(_LONGEST_JOB_S)
        assert not check or self.returncode == 0, self.output
        return self

    def end(self):
        if self.returncode is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for rank in psutil.Process(self.process.pid).children():
                    end_process(rank.pid)
            self.process.kill()
            self.process.wait()


class Cluster:
    """A folder that all ranks share, and a private socket, and so a daemon, for each node."""

    def __init__(self, folder):
        self.folder = Path(folder)
        (self.folder / "results").mkdir(parents=True, exist_ok=True)
        self.sockets = Path(tempfile.mkdtemp(prefix="ckptd-"))
        self._jobs = []

    def start(self, worker, ranks, scenarios, nodes=1, options=()):
        """`worker` is a module that calls `serve`, and `options` are torchrun's."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith("CKPTD_")} | {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command = [
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
            f"--log-dir={self.sockets}/torchrun",
            *(*options, "-m", worker, str(self.folder), str(self.sockets), str(nodes), *scenarios),
        ]
        self._jobs.append(TorchrunJob(command, environment, self.folder, ranks))
        return self._jobs[-1]

    def run_forked(self, zygote, script, ranks, scenarios, nodes=1, check=True):
        """Without torchrun, whose every rank would import the frameworks again."""
        command = [script, self.folder, self.sockets, nodes, *scenarios]
        job = ForkedJob(zygote, command, self.folder, ranks)
        try:
            return job.wait(check)
        finally:
            job.end()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for job in self._jobs:
            job.end()
        for path in list(self.sockets.iterdir()):
            if path.is_socket() and (status := daemon_status(path)):
                end_process(status["pid"])
        shutil.rmtree(self.sockets)
        shutil.rmtree(self.folder)

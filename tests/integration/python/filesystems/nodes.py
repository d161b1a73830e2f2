"""Nodes on one machine: each has its own mount of the run, its daemon, and its processes."""

import contextlib
import multiprocessing
import os
import warnings

import numpy as np
from python_support import daemon_status, end_process

import ckptd

TIMEOUT_S = 60
WAITING = "waiting for the daemon to finish"

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "ckptd._backends.torch.replicas", "python_support"])


def state_at(step, rank=0, size=1024):
    """Each rank has its own, which no other step's bytes can pass for."""
    return {f"rank{rank}": np.random.default_rng([step, rank]).random(size, np.float32)}


def assert_is_step(state, step, rank=0):
    values = state[f"rank{rank}"]
    np.testing.assert_array_equal(values, state_at(step, rank, len(values))[f"rank{rank}"])


class _Worker:
    """What a process can be asked to do."""

    def __init__(self, run, rank, ranks, store):
        self._run = run
        self._rank = rank
        self._ckpt = None
        if ranks > 1:
            import torch.distributed as dist

            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)

    def open(self, **options):
        self._ckpt = ckptd.Checkpointer(self._run, **({"timeout": TIMEOUT_S} | options))

    def stage(self, step, size=1024, **options):
        self._ckpt.save(step, state_at(step, self._rank, size), **options)

    def save(self, step, **options):
        self.stage(step, **options)
        self._ckpt.wait()

    def restore(self, size=1024):
        state = state_at(0, self._rank, size)
        step = self._ckpt.restore(state)
        assert_is_step(state, step or 0, self._rank)
        return step

    def read(self, name="", size=1024):
        """Restores without a Checkpointer."""
        state = state_at(0, self._rank, size)
        step = ckptd.restore(self._run / name, state)
        assert_is_step(state, step, self._rank)
        return step

    def call(self, name, *arguments):
        getattr(self._ckpt, name)(*arguments)


def _serve(connection, environment, *place):
    os.environ.clear()
    os.environ.update(environment)
    worker = _Worker(*place)
    while True:
        name, arguments, options = connection.recv()
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            try:
                result = getattr(worker, name)(*arguments, **options)
            except Exception as error:
                result = error
        connection.send((result, [str(each.message) for each in seen]))


class Process:
    """Has the methods of _Worker. Their errors and warnings come up here."""

    def __init__(self, node, rank, ranks, store):
        self._connection, far = _CONTEXT.Pipe()
        environment = os.environ | {"CKPTD_SOCKET": str(node.socket), "GLOO_SOCKET_IFNAME": "lo"}
        arguments = (far, environment, node.run, rank, ranks, store)
        self._process = _CONTEXT.Process(target=_serve, args=arguments)
        self._process.start()
        far.close()

    def begin(self, name, /, *arguments, **options):
        self._connection.send((name, arguments, options))

    def is_busy(self):
        return not self._connection.poll()

    def result(self):
        result, messages = self._connection.recv()
        if isinstance(result, Exception):
            raise result
        for message in messages:
            warnings.warn(message, ckptd.CheckpointWarning, stacklevel=2)
        return result

    def __getattr__(self, name):
        def ask(*arguments, **options):
            self.begin(name, *arguments, **options)
            return self.result()

        return ask

    def kill(self):
        self._process.kill()
        self._process.join()
        self._connection.close()


class Team:
    """One rank on each node. All make the same calls."""

    def __init__(self, *nodes):
        store = nodes[0].socket.with_name(f"store-{len(nodes[0].processes)}")
        self.ranks = [node.start(rank, len(nodes), store) for rank, node in enumerate(nodes)]

    def __getattr__(self, name):
        def ask(*arguments, **options):
            for rank in self.ranks:
                rank.begin(name, *arguments, **options)
            return [rank.result() for rank in self.ranks]

        return ask


class Node:
    def __init__(self, run, socket):
        self.run = run
        self.socket = socket
        self.processes = []

    def start(self, rank=0, ranks=1, store=None):
        self.processes.append(Process(self, rank, ranks, store))
        return self.processes[-1]

    def open(self, **options):
        process = self.start()
        process.open(**options)
        return process

    def daemon_pid(self):
        return daemon_status(self.socket)["pid"]

    def crash(self):
        for process in self.processes:
            process.kill()
        if status := daemon_status(self.socket):
            end_process(status["pid"])


@contextlib.contextmanager
def ignoring(message):
    """For a warning that depends on timing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message, ckptd.CheckpointWarning)
        yield


def folders_in(run):
    return sorted(name for name in os.listdir(run) if not name.startswith("."))

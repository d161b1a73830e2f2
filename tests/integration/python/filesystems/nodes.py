"""Nodes on one machine: each has its own mount of the run, its daemon, and its processes."""

import contextlib
import multiprocessing
import os
import subprocess
import warnings
from pathlib import Path

import numpy as np
from python_support import daemon_status, end_process

import ckptd
from ckptd import _native
from ckptd._session.session import ALL_SAVES
from ckptd._state.arrays import HOST

TIMEOUT_S = 60
WAITING = "waiting for the daemon to finish"

_PROGRAMS = Path(_native.__file__).with_name("bin")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["ckptd", "numpy.random", "numpy.testing", "python_support"])


def _values(step, size, rank=0):
    """No other step's or rank's bytes can pass for these."""
    return np.random.default_rng([step, rank]).random(size, np.float32)


def state_at(step, size=1024):
    return {"values": _values(step, size)}


def assert_is_step(state, step):
    np.testing.assert_array_equal(state["values"], _values(step, len(state["values"])))


class _Trainer:
    """What the process of a job without ranks can be asked to do."""

    def __init__(self, run):
        self._run = run
        self._ckpt = None

    def open(self, **options):
        self._ckpt = ckptd.Checkpointer(self._run, **({"timeout": TIMEOUT_S} | options))

    def stage(self, step, size=1024, **options):
        self._ckpt.save(step, state_at(step, size), **options)

    def save(self, step, **options):
        self.stage(step, **options)
        self._ckpt.wait()

    def restore(self, size=1024):
        state = state_at(0, size)
        step = self._ckpt.restore(state)
        assert_is_step(state, step)
        return step

    def read(self, name="", size=1024):
        """Restores without a Checkpointer."""
        state = state_at(0, size)
        step = ckptd.restore(self._run / name, state)
        assert_is_step(state, step)
        return step

    def wait(self):
        self._ckpt.wait()

    def close(self):
        self._ckpt.close()


class _Rank:
    """The same for one of several ranks. It calls the library as a C program would, since Python's
    ranks need torch, whose import takes minutes in the emulated machine of the NFS tests."""

    def __init__(self, run, rank, ranks):
        self._run = run
        self._rank = rank
        self._ranks = ranks
        self._handle = None

    def _rows(self, values):
        address = values.ctypes.data
        return [(f"rank{self._rank}", "float32", values.shape, address, values.nbytes, HOST, 0)]

    def open(self, epoch, timeout=TIMEOUT_S, **options):
        options |= {"rank": self._rank, "world_size": self._ranks, "epoch": epoch}
        options |= {"timeout_ms": 1000 * timeout, "daemon_path": bytes(_PROGRAMS / "ckptd")}
        self._handle = _native.open_run(bytes(self._run), options)
        return self._handle.epoch()

    def stage(self, step, size=1024, labels=(), name=None, frozen=False):
        values = _values(0 if frozen else step, size, self._rank)
        options = {} if name is None else {"name": name.encode()}
        self._handle.save(step, self._rows(values), (), tuple(map(str.encode, labels)), (), options)

    def save(self, step, **options):
        self.stage(step, **options)
        self.wait()

    def _read(self, reader, size):
        values = np.zeros(size, np.float32)
        reader.read(self._rows(values))
        step = reader.info()[1]
        np.testing.assert_array_equal(values, _values(step, size, self._rank))
        return step

    def restore(self, size=1024):
        with contextlib.closing(self._handle.restore_begin({})) as reader:
            step = self._read(reader, size)
            self._handle.restore_end(reader)
        return step

    def read(self, name="", size=1024):
        reader = _native.open_reader(bytes(self._run / name), {"rank": self._rank})
        with contextlib.closing(reader):
            return self._read(reader, size)

    def wait(self):
        self._handle.wait(ALL_SAVES)

    def close(self):
        self.wait()
        self._handle.close()


def _serve(connection, environment, worker):
    os.environ.clear()
    os.environ.update(environment)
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
    """Has the methods of its worker. Their errors and warnings come up here."""

    def __init__(self, node, worker):
        self._connection, far = _CONTEXT.Pipe()
        environment = os.environ | {"CKPTD_SOCKET": str(node.socket)}
        arguments = (far, environment, worker)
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
        self.ranks = [node.start(_Rank(node.run, at, len(nodes))) for at, node in enumerate(nodes)]

    def open(self, **options):
        epoch = self.ranks[0].open(0, **options)
        for rank in self.ranks[1:]:
            rank.open(epoch, **options)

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

    def start(self, worker=None):
        self.processes.append(Process(self, worker or _Trainer(self.run)))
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


def ckptctl(*arguments):
    result = subprocess.run([_PROGRAMS / "ckptctl", *arguments], capture_output=True, check=False)
    assert result.returncode == 0, result.stderr


def folders_in(run):
    return sorted(name for name in os.listdir(run) if not name.startswith("."))

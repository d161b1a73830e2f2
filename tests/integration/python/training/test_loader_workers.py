"""DataLoader workers inherit the Checkpointer, or are sent it, and can do it no harm."""

import copy
import gc
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from python_support import daemon_status, end_process, run_python, wait_until
from state_support import assert_same
from torch.utils.data import DataLoader, Dataset

import ckptd

pytestmark = pytest.mark.slow


class KnowsTheTrainer(Dataset):
    """Like a dataset with a reference to its trainer. An item tells what a worker's save did."""

    def __init__(self, ckpt, ticket=None):
        self.ckpt, self.ticket = ckpt, ticket

    def __len__(self):
        return 2

    def __getitem__(self, index):
        try:
            self.ckpt.save(99, {"from": "a worker"})
        except ckptd.ClosedError:
            self.ckpt.close()
            return "refused"
        return "saved"


def read_all(dataset, method):
    return list(
        DataLoader(dataset, None, num_workers=1, multiprocessing_context=method, timeout=90)
    )


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_come_and_go_while_a_save_is_unfinished(run, stop_daemon, ckpt, method):
    state = {"w": torch.randn(2**20)}
    ckpt.prepare(state)
    continue_daemon = stop_daemon(ckpt)
    ticket = ckpt.save(1, state)
    assert read_all(KnowsTheTrainer(ckpt, ticket), method) == ["refused"] * 2
    assert ticket.state == "staged"
    continue_daemon()
    ticket.wait()
    ckpt.save(2, state).wait()
    assert ckptd.steps(run) == [1, 2]
    assert_same(ckptd.load(run, step=1), state)

    other_job = "import sys, ckptd; ckptd.Checkpointer(sys.argv[1])"
    assert "LockedError" in run_python(other_job, run).stderr


@pytest.mark.usefixtures("warnings_allowed")
def test_workers_are_forked_while_another_thread_is_inside_save(run):
    weights, done = torch.zeros(2**20), threading.Event()

    def keep_saving(ckpt):
        step = 0
        while not done.is_set():
            step += 1
            ckpt.save(step, [weights.fill_(step)])
        return step

    with ckptd.Checkpointer(run, keep_last=2) as ckpt, ThreadPoolExecutor(1) as pool:
        saver = pool.submit(keep_saving, ckpt)
        try:
            for _ in range(8):
                assert read_all(KnowsTheTrainer(ckpt), "fork") == ["refused"] * 2
        finally:
            done.set()
    assert ckptd.steps(run)[-1] == saver.result()
    assert_same(ckptd.load(run), [torch.full_like(weights, saver.result())])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_dropping_a_copy_closes_nothing(ckpt, run, duplicate):
    duplicate(KnowsTheTrainer(ckpt, ckpt.save(1, {"n": 1})))
    gc.collect()
    ckpt.save(2, {"n": 2}).wait()
    assert ckptd.steps(run) == [1, 2]


DIES_BEFORE_ITS_WORKER = """
    import os, signal, sys, time, ckptd
    from torch.utils.data import DataLoader, IterableDataset

    class Slow(IterableDataset):
        def __iter__(self):
            yield os.getpid()
            time.sleep(300)

    ckpt = ckptd.Checkpointer(sys.argv[1])
    ckpt.save(1, {"n": 1})
    batches = iter(DataLoader(Slow(), None, num_workers=1, multiprocessing_context="fork"))
    print(next(batches), flush=True)
    ckpt.save(2, {"n": 2})
    sys.stdin.readline()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def connected_pids(socket_path):
    return [run["pid"] for run in daemon_status(socket_path)["runs"] if run["connected"]]


def test_a_living_worker_does_not_hide_the_trainers_death(run, socket_path):
    command = [sys.executable, "-c", textwrap.dedent(DIES_BEFORE_ITS_WORKER), run]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        worker_pid = int(trainer.stdout.readline())
        try:
            assert connected_pids(socket_path) == [trainer.pid]
            trainer.stdin.close()
            assert trainer.wait(60) == -signal.SIGKILL
            wait_until(lambda: not connected_pids(socket_path))
            with ckptd.Checkpointer(run, timeout=30) as ckpt:
                assert ckpt.restore({"n": 0}) == 2
                ckpt.save(3, {"n": 3})
            assert psutil.Process(worker_pid).status() != psutil.STATUS_ZOMBIE
        finally:
            end_process(worker_pid)
    assert ckptd.steps(run) == [1, 2, 3]

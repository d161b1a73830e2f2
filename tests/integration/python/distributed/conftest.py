"""The launches that the tests share. Each runs once, when a test first asks for it."""

import os
import signal
from unittest import mock

import pytest
from cluster import Cluster
from python_support import wait_until

from distributed import training_worker
from distributed.outcomes import save

TRAINING = "distributed.training_worker"


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("ranks")) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def folder(shared_cluster):
    return shared_cluster.folder


@pytest.fixture(scope="package")
def first_job(shared_cluster):
    """Two ranks on two nodes, which are killed."""
    return shared_cluster.run(
        TRAINING, 2, ["unbroken", "overlapped", "killed"], nodes=2, check=False
    )


@pytest.fixture(scope="package")
def second_job(shared_cluster, first_job, folder):
    """The same ranks again, until torchrun gets a preemption's warning."""
    options = ["--signals-to-handle=SIGTERM,SIGINT,SIGUSR1"]
    job = shared_cluster.start(TRAINING, 2, ["resumed", "sizes", "preempted"], 2, options)
    wait_until(lambda: job.returncode is not None or len([*folder.glob("training-*")]) == 2, 280)
    job.process.send_signal(signal.SIGUSR1)
    return job.wait(check=False)


@pytest.fixture(scope="package")
def plain_state(shared_cluster, folder):
    """What a single process with no process group has saved in `folder / "plain"`."""
    state = training_worker.build("plain")
    training_worker.train(state, 2)
    with mock.patch.dict(os.environ, CKPTD_SOCKET=str(shared_cluster.sockets / "0")):
        save(folder / "plain", state)
    return training_worker.gathered(state)


@pytest.fixture(scope="package")
def four_ranks(shared_cluster, second_job, plain_state):
    """Four ranks on two nodes, of which the last scenario kills one.

    They come after the second job, which needs the slots that the daemons hold from the first.
    """
    from distributed.rows_worker import SCENARIOS

    return shared_cluster.run("distributed.rows_worker", 4, list(SCENARIOS), nodes=2, check=False)

"""The launches that the tests share. Each runs once, when a test first asks for it."""

import contextlib
import os
import signal
from unittest import mock

import pytest
from cluster import Cluster
from launcher import Zygote
from python_support import wait_until

from distributed import training_worker
from distributed.outcomes import save

PRELOADED = ("torch._dynamo", "torch.distributed.fsdp", "transformers.models.gpt2.modeling_gpt2")


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("ranks")) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def run_ranks(shared_cluster):
    """Runs a worker's scenarios on two nodes. The last scenario kills a rank."""
    with contextlib.closing(Zygote(PRELOADED)) as zygote:
        yield lambda worker, ranks, scenarios: shared_cluster.run_forked(
            zygote, worker.__file__, ranks, scenarios, nodes=2, check=False
        )


@pytest.fixture(scope="package")
def folder(shared_cluster):
    return shared_cluster.folder


@pytest.fixture(scope="package")
def first_job(run_ranks):
    """Two ranks on two nodes, which are killed."""
    return run_ranks(training_worker, 2, ["unbroken", "overlapped", "killed"])


@pytest.fixture(scope="package")
def second_job(shared_cluster, first_job, folder):
    """The same ranks again under torchrun, until that gets a preemption's warning."""
    options = ["--signals-to-handle=SIGTERM,SIGINT,SIGUSR1"]
    scenarios = ["resumed", "sizes", "preempted"]
    job = shared_cluster.start(training_worker.__name__, 2, scenarios, 2, options)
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
def four_ranks(run_ranks, second_job, plain_state):
    """Four ranks on two nodes, of which the last scenario kills one.

    They come after the second job, which needs the slots that the daemons hold from the first.
    """
    from distributed import rows_worker

    return run_ranks(rows_worker, 4, rows_worker.SCENARIOS)

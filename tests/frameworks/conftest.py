import shutil
import signal
import tempfile

import killing
import pytest
from launcher import Job, Zygote
from python_fixtures import *  # noqa: F403

PRELOADED = (
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torchdata.stateful_dataloader",
    "accelerate",
    "bitsandbytes",
    "deepspeed",
    "lightning",
    "omegaconf",
    "peft",
    "pytest",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.t5.modeling_t5",
    "transformers.trainer_seq2seq",
)


@pytest.fixture
def fresh_accelerate():
    """For Trainers in the test's own process."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="session")
def zygote():
    started = Zygote(PRELOADED)
    yield started
    started.close()


@pytest.fixture
def launch(zygote, socket_path):
    """Starts a script with the test's environment, in a working directory of the test's own.

    With `ranks` it runs as under torchrun.
    """
    folder, jobs = tempfile.mkdtemp(prefix="ckptd-jobs-"), []

    def start(script, *arguments, ranks=None, env=None, moment=None, victim=None):
        jobs.append(Job(zygote, folder, [script, *arguments], ranks, env or {}, moment, victim))
        return jobs[-1]

    yield start
    for job in jobs:
        job.end()
    shutil.rmtree(folder)


@pytest.fixture
def killed_ten_times(launch):
    """Kills ten attempts at seeded moments, and returns the job that then runs to its end.

    The script must resume by itself, and have 25 saves or more to make, with a step between them.
    `victim` is the rank to kill, where not all of them save.
    """

    def run(script, *arguments, ranks=None, env=None, seed=1, victim=None):
        for moment in killing.moments(seed, 10):
            job = launch(script, *arguments, ranks=ranks, env=env, moment=moment, victim=victim)
            job.wait(check=False)
            assert killing.LAST_WORDS in job.output, f"{moment} never came:\n{job.output}"
            assert job.returncode == -signal.SIGKILL or (ranks and job.returncode), job.output
        return launch(script, *arguments, ranks=ranks, env=env).wait()

    return run

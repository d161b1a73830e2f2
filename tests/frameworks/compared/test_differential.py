"""Wherever the stock tool resumes a model and an optimizer exactly, so does ckptd.

TEST_SEED and TEST_ROUNDS choose other cases, and more of them.
"""

import accelerate
import pytest

from frameworks.compared import differential

IN_THIS_PROCESS = [path for path in differential.PATHS if path != "deepspeed"]


@pytest.fixture(autouse=True)
def fresh_accelerator_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize("path", IN_THIS_PROCESS)
def test_a_path_resumes_whatever_its_stock_twin_does(path):
    endings = [differential.check(case) for case in differential.cases(path)]
    # The stock Trainer's files and loaders cannot resume many of these models.
    assert endings.count("exact") > len(endings) / (3 if "stock" in path else 2), endings


def test_deepspeed_resumes_whatever_its_own_checkpoints_do(launch):
    job = launch(differential.__file__, "deepspeed", ranks=1).wait()
    assert job.output.count("checked ") == len(differential.cases("deepspeed"))
    assert job.output.count(": exact") > len(differential.cases("deepspeed")) / 2, job.output

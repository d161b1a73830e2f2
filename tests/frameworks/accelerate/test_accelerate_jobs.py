"""Whole Accelerate jobs that are preempted or killed, against the same job with no checkpoints."""

import os
from pathlib import Path

import pytest
import torch
from python_support import assert_same

import ckptd

from frameworks.accelerate.accelerate_training import load_t5

SCRIPT = Path(__file__).with_name("accelerate_training.py")
EXAMPLE = Path(__file__).parents[3] / "client/examples/accelerate/train.py"
RANKS = {"plain": None, "ddp": 2, "fsdp2": 2, "zero3": 2}
EXPORTED = ("accelerator/models/0/t5", "accelerator/models/0/model/t5")
SHORT = "--epochs=3"
SLOW = pytest.mark.skipif(
    not os.environ.get("TEST_ALL_KILLS"), reason="starts 24 processes; set TEST_ALL_KILLS=1"
)


def results(folder):
    return [torch.load(path) for path in sorted(folder.glob("*.pt"))]


def assert_ends_as_stock_does(launch, run, strategy, *options):
    launch(SCRIPT, strategy, run / "stock", *options, ranks=RANKS[strategy]).wait()
    expected = results(run / "stock")
    assert len(expected) == (RANKS[strategy] or 1)
    assert_same(results(run / "ours"), expected)
    return expected[0]["weights"]


@pytest.mark.parametrize(
    "strategy", [pytest.param("ddp", marks=pytest.mark.oldest), "fsdp2", "zero3"]
)
def test_a_preempted_job_resumes_in_the_middle_of_an_epoch(launch, run, strategy):
    arguments = (SCRIPT, strategy, run / "ours", f"--run={run / 'run'}", "--save-every=5", SHORT)
    first = launch(*arguments, "--preempt-at=7", ranks=2).wait()
    second = launch(*arguments, "--seed=5", ranks=2).wait()
    assert second.output.count("resumed from 7") == 2
    assert "CheckpointWarning" not in first.output + second.output
    weights = assert_ends_as_stock_does(launch, run, strategy, SHORT)

    saved = ckptd.load(run / "run")["accelerator"]["models"][0]
    saved = saved["model"] if strategy == "zero3" else saved
    assert all(torch.equal(saved[name], weight) for name, weight in weights.items())
    assert saved["t5.lm_head.weight"].data_ptr() == saved["t5.shared.weight"].data_ptr()

    ckptd.export(run / "run", run / "exported", key=EXPORTED[strategy == "zero3"])
    exported = load_t5(run / "exported").state_dict()
    assert all(torch.equal(exported[name[len("t5.") :]], w) for name, w in weights.items())


def test_a_ddp_model_is_known_to_be_replicated_unless_under_local_sgd(launch, run):
    launch(SCRIPT.with_name("accelerate_replicas.py"), run, ranks=2).wait()
    assert ckptd.steps(run) == [1, 2]


@pytest.mark.parametrize(
    "strategy", ["plain", *(pytest.param(name, marks=SLOW) for name in ("ddp", "fsdp2", "zero3"))]
)
def test_ten_kills(launch, killed_ten_times, run, strategy):
    arguments = (SCRIPT, strategy, run / "ours", f"--run={run / 'run'}")
    job = killed_ten_times(*arguments, ranks=RANKS[strategy])
    assert "resumed from None" not in job.output
    assert_ends_as_stock_does(launch, run, strategy)


def test_the_example_resumes(launch, run):
    def lines(name, epochs):
        output = launch(EXAMPLE, run / name, f"--epochs={epochs}").wait().output
        assert "CheckpointWarning" not in output
        return [line for line in output.splitlines() if line.startswith("step ")]

    first, rest = lines("broken", 1), lines("broken", 2)
    assert first
    assert rest
    assert first + rest == lines("unbroken", 2)

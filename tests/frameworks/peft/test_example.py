"""The PyTorch example, on the real distilgpt2."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from python_support import assert_same

import ckptd

EXAMPLE = Path(__file__).parents[3] / "client/examples/pytorch/finetune.py"


def finetune(run, *options, status=0):
    command = [sys.executable, EXAMPLE, run, "--steps=4", *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return [line for line in result.stdout.splitlines() if not line.startswith(" ")]


@pytest.mark.timeout(900)  # the first run downloads the model
def test_a_killed_run_resumes_and_ends_bit_for_bit(run):
    unbroken = finetune(run / "unbroken", "--save-every=4")
    killed = finetune(run / "killed", "--save-every=2", "--kill-after=2", status=-signal.SIGKILL)
    resumed = finetune(run / "killed", "--save-every=2")

    assert killed == unbroken[:3]
    assert resumed == ["resumed from step 2", *unbroken[3:]]
    assert resumed[-1].startswith("weights ")
    assert ckptd.steps(run / "killed") == [2, 4]

    expected = ckptd.load(run / "unbroken")
    actual = ckptd.load(run / "killed")
    for key in ("model", "optimizer", "scheduler"):
        assert_same(actual[key], expected[key])
    assert actual["model"]["lm_head.weight"] is actual["model"]["transformer.wte.weight"]
    assert torch.count_nonzero(actual["optimizer"]["state"][0]["exp_avg"]) > 0

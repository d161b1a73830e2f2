"""CUDA tensors: on the simulated runtime, and on a real device where there is one."""

import subprocess
import sys

import pytest
import torch
from cuda_support import SCRIPTS, SIMULATOR
from python_support import assert_same

import ckptd

pytestmark = pytest.mark.slow


@pytest.mark.skipif(
    not SIMULATOR.exists(), reason="needs `./run build default`, or $CKPTD_CUDA_SIM"
)
def test_device_stream_and_lifetime_on_the_simulated_runtime(run, monkeypatch):
    monkeypatch.setenv("CKPTD_CUDART", str(SIMULATOR))
    command = [sys.executable, SCRIPTS / "simulated_cuda.py", run]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stdout) == (0, "checked\n"), result.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_tensors_hold_their_values_at_the_call(ckpt, run):
    expected = {"w": torch.randn(2048, 2048), "turned": torch.randn(64, 32).t()}
    with torch.cuda.stream(torch.cuda.Stream()):
        state = {key: tensor.cuda() for key, tensor in expected.items()}
        ticket = ckpt.save(1, state)
        for tensor in state.values():
            tensor.zero_()
        ticket.wait()
        assert_same(ckptd.load(run), expected)
        assert ckptd.load(run, device="cuda")["w"].is_cuda
        ckpt.restore(state)
        assert_same({key: tensor.cpu() for key, tensor in state.items()}, expected)

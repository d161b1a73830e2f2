"""Loading needs no GPU, wherever the checkpoint came from."""

import subprocess
import sys

import pytest
import torch
from cuda_support import SCRIPTS, SIMULATOR
from python_support import run_python
from state_support import assert_same, small_model, snapshot

import ckptd

needs_simulator = pytest.mark.skipif(
    not SIMULATOR.exists(), reason="needs `./run build default`, or $CKPTD_CUDA_SIM"
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

READ_WITHOUT_CUDA = """
    import ctypes, os, sys, torch, ckptd

    runtime = ctypes.CDLL(os.environ["CKPTD_CUDART"])
    count_calls = lambda: runtime.cuda_sim_count(0)
    torch.cuda._lazy_init = torch._C._cuda_init = lambda: sys.exit("torch.cuda was initialised")

    (loaded,) = ckptd.load(sys.argv[1], step=1)
    assert loaded.device.type == "cpu" and set(loaded.tolist()) == {7}
    live = torch.zeros_like(loaded)
    with ckptd.Checkpointer(sys.argv[1]) as ckpt:
        ckpt.restore([live], step=1)
        assert torch.equal(live, loaded)

        state = {"w": live, "device": torch.device("cuda", 3), "rng": ckptd.RngState()}
        ckpt.prepare(state)
        ckpt.save(4, state)
        ckpt.restore(state)
    assert ckptd.load(sys.argv[1])["device"] == state["device"] == torch.device("cuda", 3)
    print(count_calls(), torch.cuda.is_initialized())

    runtime.cudaGetDeviceCount(ctypes.byref(ctypes.c_int()))  # a call would have been counted
    print(count_calls())
"""


@needs_simulator
@pytest.mark.slow
def test_what_a_gpu_saved_is_read_with_no_cuda_call(run, monkeypatch):
    monkeypatch.setenv("CKPTD_CUDART", str(SIMULATOR))
    subprocess.run([sys.executable, SCRIPTS / "simulated_cuda.py", run], timeout=120, check=True)
    result = run_python(READ_WITHOUT_CUDA, run)
    assert (result.returncode, result.stdout) == (0, "0 False\n1\n"), result.stderr


@pytest.mark.parametrize("default", ["cuda:3", "meta"])
def test_torchs_default_device_does_not_decide_where_tensors_load(ckpt, run, default):
    saved = {"w": torch.randn(3, 4), "grown": [torch.ones(2)], "sparse": torch.eye(2).to_sparse()}
    live = {"w": torch.zeros(4, 3).t(), "grown": [], "sparse": torch.eye(2).to_sparse()}
    with torch.device(default):
        ckpt.save(1, saved).wait()
        loaded = ckptd.load(run)
        ckpt.restore(live)
    assert_same(loaded, saved)
    assert_same(live, saved)


@needs_gpu
def test_the_last_gpus_state_loads_while_the_gpus_are_hidden(ckpt, run, monkeypatch):
    model = small_model(0).to(torch.cuda.device_count() - 1)
    ckpt.save(1, {"model": model, "rng": ckptd.RngState()}).wait()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = "import sys, ckptd; print(ckptd.load(sys.argv[1])['model']['0.weight'].tolist())"
    result = run_python(code, run)
    assert result.stdout == f"{model[0].weight.tolist()}\n", result.stderr


@needs_gpu
def test_restoring_makes_no_second_copy_on_the_device(ckpt):
    model = torch.nn.Linear(2048, 2048, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2048, device="cuda")).sum().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer}
    ckpt.save(1, state)
    expected = snapshot(state)
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_allocated()
    ckpt.restore(state)
    assert torch.cuda.max_memory_allocated() - before_bytes < model.weight.nbytes / 4
    torch.testing.assert_close(model.state_dict(), expected["model"], rtol=0, atol=0)
    moments = optimizer.state_dict()["state"]
    torch.testing.assert_close(moments, expected["optimizer"]["state"], rtol=0, atol=0)

"""ckptctl export, stopped by a signal."""

import os
import signal
import subprocess

import pytest
import torch

import ckptd


@pytest.fixture(scope="module")
def run(daemon, tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    with ckptd.Checkpointer(path) as checkpointer:
        checkpointer.save(1, {"model": {"w": torch.zeros(48 << 20, dtype=torch.float16)}})
    return path


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_removes_the_drafts_and_keeps_the_old_export(run, tmp_path, number):
    (tmp_path / "model.safetensors").write_text("old")
    command = ["ckptctl", "export", run, tmp_path, "--force", "--dtype", "float64"]
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as process:
        while not any(tmp_path.glob(".ckptd-export-*/*")):
            assert process.poll() is None
        process.send_signal(number)
        assert process.wait(60) == -number
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert (tmp_path / "model.safetensors").read_text() == "old"

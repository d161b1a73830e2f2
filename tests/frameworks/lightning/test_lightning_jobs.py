"""Lightning jobs in processes of their own: kills, ranks, Slurm's signal and the exit status."""

import os
from pathlib import Path

import pytest
import torch
from python_support import assert_same, how_runs_ended

import ckptd

from frameworks.lightning.lightning_support import either_format  # noqa: F401

pytestmark = pytest.mark.usefixtures("either_format")

SCRIPT = Path(__file__).with_name("lightning_training.py")
TORCHRUN = {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}


def names(folder):
    return sorted(path.name for path in folder.glob("*.ckpt"))


@pytest.mark.parametrize(("strategy", "ranks"), [("auto", None), ("ddp", 2)])
def test_ten_kills_end_with_the_stock_weights(launch, killed_ten_times, run, strategy, ranks):
    stock, options = run.with_name("stock"), {"ranks": ranks, "env": TORCHRUN if ranks else {}}
    launch(SCRIPT, "stock", stock, strategy, **options).wait()
    job = killed_ten_times(SCRIPT, "ours", run, strategy, victim=0, **options)
    assert "Restored all states" in job.output
    assert_same(torch.load(f"{run}.pt"), torch.load(f"{stock}.pt"))
    # Lightning forgets a removal if it is killed between that and the save before it.
    assert set(names(run)) >= set(names(stock))
    assert [name for name in names(run) if name.startswith("last")] == ["last.ckpt"]
    assert all(found.path.endswith(".ckpt") for found in ckptd.checkpoints(run))
    assert all(ckptd.verify(run / name) for name in names(run))


def test_forked_ranks_hand_their_weights_back(launch, run):
    launch(SCRIPT, "short", run, "ddp_fork").wait()
    assert_same(torch.load(f"{run}.pt"), ckptd.load(run / "last.ckpt")["state_dict"])


@pytest.mark.parametrize("last_to_save", ["child", "parent"])
def test_a_forked_rank_that_crashes_has_died(launch, run, socket_path, last_to_save):
    job = launch(SCRIPT, "crash_in_fork", run, last_to_save).wait(check=False)
    assert "ZeroDivisionError" in job.output
    assert (run / "on_exception.ckpt").exists() == (last_to_save == "parent"), job.output
    assert how_runs_ended(socket_path) == ["died"]


def test_slurm_requeues_only_once_the_save_is_durable(launch, run, tmp_path):
    scontrol, seen = tmp_path / "scontrol", tmp_path / "seen"
    scontrol.write_text(f"#!/bin/sh\nls {run} > {seen}\n")
    scontrol.chmod(0o755)
    slurm = {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    slurm |= {"SLURM_NODEID": "0", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    launch(SCRIPT, "requeue", run, env=slurm).wait()
    assert {"hpc_ckpt_1.ckpt", "epoch=1-step=4.ckpt"} <= set(seen.read_text().split())
    output = launch(SCRIPT, "requeue", run, env=slurm).wait().output
    assert f"Restored all states from the checkpoint at {run}/hpc_ckpt_1.ckpt" in output


def test_every_fabric_rank_loads_the_save_that_is_under_way(launch, run):
    launch(SCRIPT, "fabric", run, ranks=2, env=TORCHRUN).wait()
    assert ckptd.load(run / "state.ckpt")["step"] == 2


def test_a_save_that_is_lost_at_exit_fails_the_process(launch, run):
    job = launch(SCRIPT, "lose_at_exit", run).wait(check=False)
    assert job.returncode == 1
    assert "saving step 2" in job.output or f"writing {run}/second.ckpt" in job.output
    assert [name for name in names(run) if ckptd.steps(run / name)] == ["first.ckpt"]


def test_a_script_that_ends_still_makes_its_last_removal(launch, run):
    launch(SCRIPT, "end_with_a_removal", run).wait()
    assert names(run) == ["second.ckpt"]


def test_the_name_pytorch_lightning(launch, run):
    launch(SCRIPT, "old_name", run).wait()
    assert names(run) == ["epoch=2-step=6.ckpt", "last.ckpt"]
    assert os.readlink(run / "last.ckpt") == "epoch=2-step=6.ckpt"


def test_the_cli_builds_the_model_that_ckpt_path_holds(launch, run):
    pytest.importorskip("jsonargparse", reason="LightningCLI needs jsonargparse")
    launch(SCRIPT, "cli", run).wait()

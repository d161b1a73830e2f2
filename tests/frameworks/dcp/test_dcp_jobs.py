"""DCP in whole jobs: several ranks, kills, the exit status and the example."""

import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from killing import Moment

import ckptd
from ckptd.adapters.dcp import Reader

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[2] / "client/examples/dcp/train.py"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def test_layouts_on_two_ranks_load_on_three_and_on_one(launch, run):
    launch(HERE / "dcp_ranks.py", run, "save", ranks=2).wait()
    launch(HERE / "dcp_ranks.py", run, "load", ranks=3).wait()

    for step in (1, 2):
        model = ckptd.load(run / "sync", step)["model"]
        assert torch.equal(model["uneven"].flatten(), torch.arange(1.0, 22) * step)
        assert torch.equal(model["also_plain"].flatten(), torch.arange(1.0, 601) * step)
        assert model["tied"] is model["plain"]
    ckptd.export(run / "sync", run / "exported", step=1, key="model")
    exported = safetensors.torch.load_file(run / "exported/model.safetensors")
    assert torch.equal(exported["uneven"].flatten(), torch.arange(1.0, 22))
    assert torch.equal(exported["also_plain"].flatten(), torch.arange(1.0, 601))
    deduplicated, per_rank = ckptd.checkpoints(run / "sync")[:2]
    assert per_rank.raw_bytes - deduplicated.raw_bytes > 4000
    state = {"model": {"columns": torch.zeros(2, 5)}, "rank1": {"at": None}}
    dcp.load(state, storage_reader=Reader(run / "sync/step-1"))
    assert torch.equal(state["model"]["columns"].flatten(), torch.arange(1.0, 11))
    assert state["rank1"] == {"at": 2}


@pytest.mark.parametrize(("strategy", "ranks"), [("plain", None), ("fsdp", 2)])
def test_ten_kills_end_with_the_weights_of_an_unbroken_run(
    launch, killed_ten_times, run, strategy, ranks
):
    script, stock, ours = HERE / "dcp_training.py", run.parent / "stock.pt", run.parent / "ours.pt"
    launch(script, run, stock, strategy, "stock", ranks=ranks).wait()
    last = killed_ten_times(script, run, ours, strategy, "ours", ranks=ranks)
    assert "resumed from" in last.output
    torch.testing.assert_close(torch.load(ours), torch.load(stock), rtol=0, atol=0)
    assert ckptd.steps(run) == [25, 26]


@pytest.mark.oldest
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_resume_exactly_after_a_kill(launch, run, strategy):
    script, stock, ours = HERE / "dcp_training.py", run.parent / "stock.pt", run.parent / "ours.pt"
    launch(script, run, stock, strategy, "stock", ranks=2).wait()
    moment = Moment("in a save", 4, 0.7, with_daemon=False)
    launch(script, run, ours, strategy, "ours", ranks=2, moment=moment).wait(check=False)
    output = launch(script, run, ours, strategy, "ours", ranks=2).wait().output
    assert re.findall(r"resumed from (\d+)", output) in (["4", "4"], ["5", "5"]), output
    torch.testing.assert_close(torch.load(ours), torch.load(stock), rtol=0, atol=0)


@pytest.mark.parametrize("save", ["save", "async_save"])
def test_a_save_that_is_lost_at_exit_fails_the_process(launch, run, save):
    script = run.parent / "script.py"
    script.write_text(
        "import os, sys, torch, torch.distributed.checkpoint as dcp\n"
        "from ckptd.adapters.dcp import Writer\n"
        "state, run = {'w': torch.ones(3)}, sys.argv[1]\n"
        "dcp.save(state, storage_writer=Writer(run, step=1, durable=True))\n"
        "os.rename(run + '/.pending', run + '/.moved')\n"
        f"dcp.{save}(state, storage_writer=Writer(run, step=2))\n"
    )
    job = launch(script, run).wait(check=False)
    assert job.returncode == 1
    assert "the exit status will not be 0" in job.output
    assert ckptd.steps(run) == [1]


def test_the_example_resumes_and_reshards(launch, run):
    def losses(job):
        return re.findall(r"step (\d+): loss ([\d.]+)", job.output)

    unbroken = losses(launch(EXAMPLE, run / "a", "--steps=20").wait())
    launch(EXAMPLE, run / "b", "--steps=10").wait()
    assert losses(launch(EXAMPLE, run / "b", "--steps=20").wait()) == unbroken[1:]
    assert "resumed from step 20" in launch(EXAMPLE, run / "b", "--steps=40", ranks=2).wait().output
    launch(EXAMPLE, run / "b", "--steps=50").wait()
    assert sorted(path.name for path in run.glob("b/*step-*")) == ["step-30", "step-40", "step-50"]

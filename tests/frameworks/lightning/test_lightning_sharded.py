"""FSDP, ModelParallel and DeepSpeed, on CPU ranks. lightning_sharding.py has the assertions."""

from pathlib import Path

import lightning
import pytest
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy

import ckptd
from ckptd.adapters.lightning import CheckpointIO

from frameworks.lightning.lightning_training import make_trainer

SCRIPT = Path(__file__).with_name("lightning_sharding.py")
TORCHRUN = {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0", "DS_ACCELERATOR": "cpu"}
LAYOUTS = {
    "fsdp": ["sharded", "full"],
    "parallel": ["sharded", "full", "sharded-stock"],
    "deepspeed": ["2", "3"],
}


@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.parametrize("owner", ["trainer", "fabric"])
def test_a_resume_is_that_of_stock_lightning_and_takes_nothing_damaged(launch, run, owner, kind):
    cases = [f"{owner}-{kind}-{layout}" for layout in LAYOUTS[kind]]
    output = launch(SCRIPT, run, *cases, ranks=2, env=TORCHRUN).wait().output
    assert all(f"passed {case}\n" in output for case in cases)
    if (owner, kind) == ("trainer", "parallel"):
        launch(SCRIPT, run, "other-parallel-sharded", ranks=3, env=TORCHRUN).wait()


def test_our_format_is_refused_where_the_strategy_could_not_read_it():
    for strategy in (DeepSpeedStrategy(), ModelParallelStrategy(save_distributed_checkpoint=False)):
        with pytest.raises(ckptd.UnsupportedError, match="reads only its own files"):
            make_trainer([], 1, strategy=strategy, plugins=[CheckpointIO(keep_last=2)])
    strategy = lightning.fabric.strategies.DeepSpeedStrategy()
    with pytest.raises(ckptd.UnsupportedError, match="DeepSpeedStrategy"):
        lightning.Fabric(
            accelerator="cpu", strategy=strategy, plugins=[CheckpointIO(format="ckptd")]
        )

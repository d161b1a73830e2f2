"""Overlap under each framework, and the slots that the adapters warm."""

import copy
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
    WeightAveraging,
)
from python_support import assert_same
from torch.distributed.checkpoint.state_dict import get_state_dict

import ckptd
from ckptd._session import fence
from ckptd.adapters import dcp as our_dcp
from ckptd.adapters.dcp import open_runs
from ckptd.adapters.lightning import CheckpointIO

from frameworks.accelerate import accelerate_training
from frameworks.lightning import lightning_training
from frameworks.lightning.lightning_training import BATCHES, make_trainer
from frameworks.transformers import transformers_training

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(autouse=True)
def fresh_frameworks(run):
    yield
    our_dcp.close()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def watch_backward(model):
    """A list that gains, at each backward pass, whether a save then awaits its fence."""
    seen = []
    parameter = next(model.parameters())
    parameter.register_hook(lambda _: seen.append(any(f.deferred for f in fence._fences)))
    return seen


def test_the_end_of_the_script_is_a_fence(launch, run):
    job = launch(Path(__file__).with_name("overlap_ending.py"), run).wait(check=False)
    assert job.returncode == 1
    assert "'model/weight' was changed in place" in job.output
    assert (ckptd.steps(run / "kept"), ckptd.steps(run / "changed")) == ([1], [])


def test_accelerate(run):
    accelerator = accelerate_training.make_accelerator(**accelerate_training.EXACT)
    training, expected = accelerate_training.Training(accelerator), {}
    seen = watch_backward(training.model)
    with ckptd.Checkpointer(run, overlap=True) as ckpt:
        for step in training.steps(epochs=1):
            expected[step] = copy.deepcopy(training.optimizer.state_dict())
            ckpt.save(step, training.state)
    assert seen[:5] == [False, False, True, True, True]
    for step, state in expected.items():
        assert_same(ckptd.load(run, step)["accelerator"]["optimizers"][0], state)


@pytest.mark.parametrize("only_model", [False, True])
def test_transformers_overlaps_while_it_rotates(run, only_model):
    options = {"max_steps": 4, "save_total_limit": 2, "save_only_model": only_model}
    trainer = transformers_training.build(run, ckptd_options={"overlap": True}, **options)
    seen, expected = watch_backward(trainer.model), {}

    def keep(_):
        expected.update(copy.deepcopy(trainer.model.state_dict()))

    trainer.add_callback(transformers_training.At("on_step_end", 3, keep))
    trainer.train()
    assert seen == [False, True, True, True]
    assert ckptd.steps(run) == [3, 4]
    assert_same(dict(ckptd.load(run, 3)["model"]), expected)


class Validated(lightning_training.Model):
    def validation_step(self, _):
        assert not any(each.deferred for each in fence._fences)


def test_lightning_overlaps_while_it_rotates_and_fences_before_averages_are_swapped(run):
    def fit(folder, **options):
        saver = ModelCheckpoint(folder, every_n_train_steps=1, monitor="step", mode="max")
        callbacks, plugins = [WeightAveraging(), saver], [CheckpointIO(**options)]
        trainer = make_trainer(callbacks, 2, plugins=plugins, num_sanity_val_steps=0)
        seen = watch_backward(model := Validated())
        trainer.fit(model, [0, 1, 2], [0])
        assert len(list(folder.glob("*.ckpt"))) == 1
        loaded = ckptd.load(saver.best_model_path)
        return seen, [loaded[key] for key in ("current_model_state", "optimizer_states")]

    seen, saved = fit(run / "overlap", overlap=True)
    assert seen == [False, True, True] * 2
    assert_same(saved, fit(run / "plain")[1])


@pytest.mark.parametrize("kind", ["averaging", "pruning"])
def test_lightning_serves_a_callback_that_changes_weights_between_epochs(run, kind):
    def fit(folder, **options):
        saver = ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=-1)
        if kind == "averaging":
            writer = StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None)
        else:
            writer = ModelPruning("l1_unstructured", amount=0.2, use_global_unstructured=False)
        model = lightning_training.Model()
        model.layers.append(torch.nn.BatchNorm1d(1))  # for which averaging adds an epoch
        make_trainer([writer, saver], 3, **options).fit(model, BATCHES)
        return sorted(folder.glob("*.ckpt"))

    ours = fit(run / "overlap", plugins=[CheckpointIO(overlap=True)])
    stock = fit(run / "stock", ours=False)
    assert_same(
        [ckptd.load(path)["state_dict"] for path in ours],
        [torch.load(path)["state_dict"] for path in stock],
    )


def test_fabric(run):
    plugin = CheckpointIO(overlap=True)
    fabric = lightning.Fabric(accelerator="cpu", plugins=[plugin])
    model = torch.nn.Linear(64, 64)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    seen, expected = watch_backward(model), copy.deepcopy(model.state_dict())
    fabric.save(run / "state.ckpt", {"model": model, "optimizer": optimizer})
    fabric.backward(model(torch.ones(64)).sum())
    optimizer.step()
    assert seen == [True]
    assert not any(each.deferred for each in fence._fences)
    plugin.teardown()
    assert_same(dict(ckptd.load(run / "state.ckpt")["model"]), dict(expected))


def test_dcp_prepares_and_overlaps_a_plain_save(run):
    model = torch.nn.Linear(1024, 1024)
    optimizer = torch.optim.AdamW(model.parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    options = {"overlap": True, "sources": [model, optimizer]}
    our_dcp.Writer(run / "step-0", **options).prepare(state)
    stats = open_runs._find(str(run)).checkpointer.stats
    assert (stats.saves_accepted, stats.slots) == (0, 2)
    assert stats.slot_bytes > 3 * model.weight.nbytes

    seen, expected = watch_backward(model), copy.deepcopy(state["model"])
    dcp.save(state, storage_writer=our_dcp.Writer(run / "step-1", **options))
    model(torch.ones(1024)).sum().backward()
    optimizer.step()
    assert seen == [True]
    assert_same(dict(ckptd.load(run)["model"]), dict(expected))
    assert ckptd.steps(run) == [1]

    with pytest.raises(ckptd.InvalidError, match="overlap cannot be used with durable"):
        our_dcp.Writer(run / "step-2", durable=True, **options)
    with pytest.raises(ckptd.UnsupportedError, match="overlap cannot be used with async_save"):
        dcp.async_save(state, storage_writer=our_dcp.Writer(run / "step-2", **options))

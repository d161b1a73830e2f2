"""An interrupted run ends with the unbroken run's weights, bit for bit."""

import signal
import subprocess
import sys

import pytest
import resuming_trainer
import torch
from state_support import assert_same, checkpoint_warnings, describe
from torch.utils.data import DataLoader

import ckptd

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'"),
]

LAST_STEP = 3 * resuming_trainer.STEPS_PER_EPOCH + 2
LOADERS = {
    "default": {},
    "own-generator": {"own_generator": True},
    "workers": {"num_workers": 2},
    "persistent-workers": {"num_workers": 2, "persistent_workers": True},
}
STOPS = {
    "twice-in-the-first-epoch": (3, 5),
    "twice-in-a-later-epoch": (10, 11),
    "at-the-edges-of-an-epoch": (8, 9, 16),
}


def outcome(state):
    return {key: state[key].state_dict() for key in ("model", "optimizer", "scheduler", "scaler")}


def unbroken(**options):
    return outcome(resuming_trainer.train(resuming_trainer.build(**options), LAST_STEP))


def interrupted(run, stops, without=None, **options):
    """Each restart is seeded differently, so that all it gets right comes from the checkpoint."""
    for seed, last_step in enumerate((*stops, LAST_STEP)):
        state = resuming_trainer.build(seed, **options)
        state.pop(without, None)
        with ckptd.Checkpointer(run) as ckpt:
            resuming_trainer.train(state, last_step, ckpt)
    return outcome(state)


@pytest.mark.parametrize("stops", STOPS)
@pytest.mark.parametrize("loader", LOADERS)
def test_dropout_shuffling_and_loss_scaling_resume(run, loader, stops):
    assert_same(interrupted(run, STOPS[stops], **LOADERS[loader]), unbroken(**LOADERS[loader]))


def test_the_comparison_notices_a_state_that_is_left_out(run):
    assert describe(interrupted(run, (3, 5), without="rng")) != describe(unbroken())


@pytest.mark.oldest
def test_a_process_that_is_killed_twice_in_one_epoch(run):
    for last_step in (10, 13):
        command = [sys.executable, resuming_trainer.__file__, run, str(last_step)]
        assert subprocess.run(command, timeout=120, check=False).returncode == -signal.SIGKILL
    with ckptd.Checkpointer(run) as ckpt:
        state = resuming_trainer.train(resuming_trainer.build(), LAST_STEP, ckpt)
    assert ckptd.steps(run) == [10, 13, LAST_STEP]
    assert_same(outcome(state), unbroken())


def test_a_rollback_in_the_middle_of_an_epoch(ckpt):
    state = resuming_trainer.train(resuming_trainer.build(), 11, ckpt)
    for step, batch in enumerate(state["data"]):
        resuming_trainer.train_step(state, step, batch)
    assert_same(outcome(resuming_trainer.train(state, LAST_STEP, ckpt)), unbroken())


def test_a_loader_with_no_position_gets_one_warning_that_names_the_remedy(ckpt):
    loader = DataLoader(torch.arange(8), shuffle=True)
    state = {"data": loader, "w": torch.ones(1)}
    with checkpoint_warnings() as texts:
        for step in range(3):
            ckpt.save(step, state).wait()
        assert ckpt.restore(state) == 2
    assert len(texts) == 1
    assert "'data'" in texts[0]
    assert "StatefulDataLoader" in texts[0]
    assert state["data"] is loader

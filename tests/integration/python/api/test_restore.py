"""Restoring in place."""

import copy
import random

import numpy as np
import pytest
import torch
from python_support import Box, assert_same, daemon_status, damage, end_process
from torch import nn

import ckptd


def make_training(seed, make_optimizer=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
    model[3].weight = model[0].weight
    optimizer = make_optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {"rng": ckptd.RngState(), "scheduler": scheduler, "optimizer": optimizer, "model": model}


def train(state, steps):
    for _ in range(steps):
        state["model"](torch.randn(4, 8)).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()


def snapshot(state):
    return copy.deepcopy({key: item.state_dict() for key, item in state.items()})


def addresses(state):
    moments = [t for entry in state["optimizer"].state.values() for t in entry.values()]
    return [t.data_ptr() for t in (*state["model"].state_dict().values(), *moments)]


@pytest.mark.parametrize(
    "make_optimizer",
    [torch.optim.AdamW, torch.optim.Adafactor, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)],
)
def test_a_fresh_trainer_continues_exactly(ckpt, make_optimizer):
    first = make_training(0, make_optimizer)
    train(first, 3)
    ckpt.save(3, first)
    train(first, 4)
    expected = snapshot(first)

    second = make_training(1, make_optimizer)
    assert ckpt.restore(second) == 3
    train(second, 4)
    assert_same(snapshot(second), expected)


def test_existing_tensors_are_read_into_with_no_second_copy(ckpt, monkeypatch):
    state = make_training(0)
    del state["rng"]
    train(state, 2)
    ckpt.save(2, state)
    expected, before = snapshot(state), addresses(state)
    train(state, 2)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", lambda *args, **kwargs: pytest.fail("allocated a tensor"))
        ckpt.restore(state)
    assert addresses(state) == before
    assert_same(snapshot(state), expected)


def test_moments_keep_their_dtype_and_follow_the_parameters_strides(ckpt):
    def make():
        weight = torch.ones(2, 3, 4, 5, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
        return weight, torch.optim.Adam([weight])

    weight, optimizer = make()
    moment = torch.randn_like(weight, dtype=torch.float32)
    optimizer.state[weight] = {"step": torch.tensor(1.0), "exp_avg": moment}
    ckpt.save(1, optimizer)
    weight, optimizer = make()
    ckpt.restore(optimizer)
    assert_same(optimizer.state[weight]["exp_avg"], moment)
    assert optimizer.state[weight]["exp_avg"].stride() == weight.stride()


def test_plain_values_are_replaced_in_the_containers_passed(ckpt):
    def make(epoch, losses, seen, best, value):
        pair = (torch.full((2,), value), epoch)
        return {"epoch": epoch, "losses": losses, "seen": seen, "best": best, "pair": pair}

    saved = make(3, [0.5, torch.ones(1)], {"a": 1}, torch.ones(3), 7.0)
    ckpt.save(1, saved)
    losses, seen = [], {"stale": 0}
    live = make(0, losses, seen, None, 0.0)
    tensor = live["pair"][0]
    ckpt.restore(live)
    assert_same(live, saved)
    assert live["losses"] is losses
    assert live["seen"] is seen
    assert live["pair"][0] is tensor


def test_strided_and_overlapping_targets(ckpt):
    def make(flat, grid):
        return {"part": flat[2:6], "flat": flat, "head": flat[:4], "turned": grid.t()}

    saved = make(torch.randn(10), torch.randn(3, 5))
    ckpt.save(1, saved)
    flat, grid = torch.zeros(10), torch.zeros(3, 5)
    ckpt.restore(make(flat, grid))
    assert_same(make(flat, grid), saved)


def test_ties_that_differ_between_the_checkpoint_and_the_live_state(ckpt):
    one, zero = torch.ones(4), torch.zeros(4)
    ckpt.save(1, [one, one])
    ckpt.save(2, [one, one * 2]).wait()
    ckpt.save(3, [Box([one * 2]), one])

    apart = [torch.zeros(4), torch.zeros(4)]
    ckpt.restore(apart, step=1)
    assert_same(apart, [one, one])
    with pytest.raises(ckptd.MismatchError, match="tied"):
        ckpt.restore([zero, zero], step=2)
    assert not zero.any()
    box = Box([zero])
    ckpt.restore([box, zero], step=3)
    assert_same([box.state[0], zero], [one * 2, one])


def test_an_objects_state_may_change_shape(ckpt):
    saved = {"rows": torch.ones(5), "count": 5}
    ckpt.save(1, {"buffer": Box(saved), "unset": Box(saved)})
    live = {"buffer": Box({"rows": torch.zeros(1)}), "unset": Box()}
    ckpt.restore(live)
    assert_same([box.state for box in live.values()], [saved, saved])


def test_an_object_and_its_state_dict_stand_in_for_each_other(ckpt):
    source, targets = nn.Linear(2, 2), [nn.Linear(2, 2), nn.Linear(2, 2)]
    ckpt.save(1, [source, source.state_dict()])
    ckpt.restore([targets[0].state_dict(), targets[1]])
    for target in targets:
        assert_same(target.state_dict(), source.state_dict())


def mismatched(ckpt):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    ckpt.save(1, {"n": 1, "model": model, "dtype": torch.ones(1), "only_saved": 1})
    other = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))
    return model, {"n": 0, "model": other, "dtype": torch.zeros(1).half(), "only_live": 1}


def test_all_mismatches_are_listed_before_anything_changes(ckpt):
    _, live = mismatched(ckpt)
    before = copy.deepcopy(live["model"].state_dict())
    with pytest.raises(ckptd.MismatchError) as raised:
        ckpt.restore(live)
    for path in ("model/1.weight", "model/1.bias", "dtype", "only_live"):
        assert f"'{path}'" in str(raised.value)
    assert "only_saved" not in str(raised.value)
    assert "overwritten" not in str(raised.value)
    assert live["n"] == 0
    assert_same(live["model"].state_dict(), before)


def test_without_strict_the_rest_is_restored(ckpt):
    model, live = mismatched(ckpt)
    before = copy.deepcopy(live["model"][1].state_dict())
    with (
        pytest.warns(ckptd.CheckpointWarning, match="also holds"),
        pytest.warns(ckptd.CheckpointWarning, match="model/1.weight"),
    ):
        assert ckpt.restore(live, strict=False) == 1
    assert live["n"] == 1
    assert_same(live["model"][0].state_dict(), model[0].state_dict())
    assert_same(live["model"][1].state_dict(), before)
    with pytest.raises(ckptd.MismatchError):
        ckpt.restore({"unrelated": torch.ones(1)}, strict=False)


@pytest.mark.parametrize(
    ("kind", "shapes", "reason"),
    [
        (torch.optim.SGD, [2, 3], "saved from Adam"),
        (torch.optim.Adam, [2], "groups of"),
        (torch.optim.Adam, [3, 2], "parameter 0"),
    ],
)
def test_another_optimizer_is_a_mismatch(ckpt, kind, shapes, reason):
    ckpt.save(1, {"optimizer": torch.optim.Adam([torch.ones(2), torch.ones(3)])})
    with pytest.raises(ckptd.MismatchError, match=reason):
        ckpt.restore({"optimizer": kind([torch.ones(n) for n in shapes])})


def test_random_generators_are_restored_last(ckpt):
    class Drawing(Box):
        def load_state_dict(self, state):
            draw()

    def draw():
        return random.gauss(0, 1), np.random.randn(), torch.rand(1).item()

    state = {"rng": ckptd.RngState(), "other": Drawing()}
    draw()
    ckpt.save(1, state)
    expected = draw()
    ckpt.restore(state)
    assert draw() == expected
    assert not torch.cuda.is_initialized()


def test_steps_that_are_and_are_not_there(ckpt, run):
    state = {"n": -1}
    assert ckpt.restore(state) is None
    with pytest.raises(ckptd.EmptyError):
        ckptd.load(run)
    with pytest.raises(ckptd.NotFoundError):
        ckpt.restore(state, step=0)
    for step in (0, 5):
        ckpt.save(step, {"n": step})
    assert (ckpt.restore(state), state) == (5, {"n": 5})
    assert (ckpt.restore(state, step=0), state) == (0, {"n": 0})
    with pytest.raises(ckptd.NotFoundError, match="3"):
        ckpt.restore(state, step=3)
    assert ckptd.load(next(run.glob("*-step-0"))) == {"n": 0}
    with pytest.raises(FileNotFoundError, match="absent"):
        ckptd.load(run / "absent")


def test_reading_needs_no_daemon(run, socket_path, monkeypatch):
    saved, live = {"w": torch.randn(100)}, {"w": torch.zeros(100)}
    with ckptd.Checkpointer(run) as ckpt:
        ckpt.save(1, saved)
    end_process(daemon_status(socket_path)["pid"])
    monkeypatch.setenv("CKPTD_AUTOSTART", "0")

    assert ckptd.steps(run) == [1]
    assert_same(ckptd.load(run), saved)
    with pytest.warns(ckptd.CheckpointWarning, match="daemon"):
        ckpt = ckptd.Checkpointer(run)
    with ckpt:
        assert ckpt.restore(live) == 1
        with pytest.raises(ckptd.DaemonError):
            ckpt.save(2, live)
    assert_same(live, saved)
    assert daemon_status(socket_path) is None


def save_two(ckpt):
    states = {step: {"w": torch.randn(100_000), "n": step} for step in (1, 2)}
    for step, state in states.items():
        ckpt.save(step, state).wait()
    return states


def test_a_damaged_file_is_an_error_that_names_it(ckpt, run):
    states = save_two(ckpt)
    pack = damage(run, 2)
    with pytest.raises(ckptd.DamagedError, match=f"{pack.parent.name}/{pack.name}"):
        ckptd.load(run, step=2)
    with pytest.raises(ckptd.DamagedError, match="partly overwritten"):
        ckpt.restore(states[1], step=2)


def test_the_latest_falls_back_past_damage_until_there_is_none_left(ckpt, run):
    states = save_two(ckpt)
    damage(run, 2)
    live = {"w": torch.zeros(100_000), "n": 0}
    with pytest.warns(ckptd.CheckpointWarning, match="step-2"):
        assert ckpt.restore(live) == 1
    assert_same(live, states[1])
    with pytest.warns(ckptd.CheckpointWarning, match="step-2"):
        assert_same(ckptd.load(run), states[1])
    damage(run, 1)
    with pytest.warns(ckptd.CheckpointWarning), pytest.raises(ckptd.DamagedError):
        ckpt.restore(live)


def test_falling_back_never_returns_a_mixed_state(ckpt, run):
    ckpt.save(1, {"old": torch.ones(1)})
    live = {"old": torch.ones(1), "new": torch.randn(100_000)}
    ckpt.save(2, live).wait()
    damage(run, 2)
    with (
        pytest.warns(ckptd.CheckpointWarning),
        pytest.raises(ckptd.MismatchError, match="partly overwritten"),
    ):
        ckpt.restore(live, strict=False)

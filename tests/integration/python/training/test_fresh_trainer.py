"""A trainer that has only just been built is restored exactly, with no side effect."""

import itertools
import random

import numpy as np
import pytest
import torch
from state_support import assert_continues_exactly, assert_same, small_model, snapshot, train
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ckptd

OPTIMIZERS = {
    **{
        name: getattr(torch.optim, name)
        for name in [
            "Adadelta",
            "Adafactor",
            "Adagrad",
            "Adamax",
            "ASGD",
            "NAdam",
            "RAdam",
            "RMSprop",
            "Rprop",
        ]
    },
    "amsgrad": lambda parameters: torch.optim.Adam(parameters, amsgrad=True),
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "tensor-rate": lambda parameters: torch.optim.AdamW(parameters, torch.tensor(0.01)),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "stateless": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "groups": lambda parameters: torch.optim.AdamW(
        [{"params": parameters[3:], "lr": 0.1, "name": "head"}, {"params": parameters[:3]}]
    ),
}


def make_trainer(seed, make_optimizer=torch.optim.AdamW):
    model = small_model(seed)
    optimizer = make_optimizer(list(model.parameters()))
    return {"model": model, "optimizer": optimizer, "scheduler": CosineAnnealingLR(optimizer, 10)}


def global_generators():
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_with_no_state_yet_continues_exactly(ckpt, name):
    assert_continues_exactly(ckpt, lambda seed: make_trainer(seed, OPTIMIZERS[name]))


def test_nothing_is_stepped_or_drawn(ckpt, run):
    saved, live = make_trainer(0), make_trainer(1)
    train(saved, 2)
    before, steps = global_generators(), []
    with register_optimizer_step_pre_hook(lambda *arguments: steps.append(arguments)):
        ckpt.prepare(live)
        assert not live["optimizer"].state
        ckpt.save(2, saved)
        ckpt.restore(live)
        ckptd.load(run)
    assert steps == []
    assert_same(global_generators(), before)
    assert all(parameter.grad is None for parameter in live["model"].parameters())
    assert_same(snapshot(live), snapshot(saved))


def test_state_that_the_checkpoint_lacks_is_dropped(ckpt):
    state = make_trainer(0)
    ckpt.save(0, state)
    state["model"][0].requires_grad_(False)
    train(state, 1)
    ckpt.save(1, state)
    expected = snapshot(state)
    state["model"][0].requires_grad_(True)
    train(state, 1)
    ckpt.restore(state, step=1)
    assert_same(snapshot(state), expected)
    ckpt.restore(state, step=0)
    assert_same(snapshot(state), snapshot(make_trainer(0)))


@pytest.mark.parametrize("steps_before", [0, 1, 4])
def test_lbfgs_whose_history_grows(ckpt, steps_before):
    def make(steps):
        model = nn.ParameterList([torch.linspace(-1, 2, 6)])
        state = {"model": model, "optimizer": torch.optim.LBFGS(model.parameters(), max_iter=2)}
        return advance(state, steps)

    def advance(state, steps):
        def closure():
            state["optimizer"].zero_grad()
            loss = state["model"][0].cumsum(0).cosh().sum()
            loss.backward()
            return loss

        for _ in range(steps):
            state["optimizer"].step(closure)
        return state

    saved, live = make(2), make(steps_before)
    ckpt.save(2, saved)
    ckpt.restore(live)
    assert_same(snapshot(advance(live, 2)), snapshot(advance(saved, 2)))


@pytest.mark.parametrize("live_length", [0, 1, 3])
def test_lists_that_grew(ckpt, live_length):
    def make(length, offset):
        values = [float(offset + i) for i in range(length)]
        records = [{"loss": value, "sample": torch.full((2,), value)} for value in values]
        return {"losses": values, "tensors": [torch.tensor(v) for v in values], "records": records}

    saved, live = make(3, 0), make(live_length, 100)
    lists = dict(live)
    ckpt.save(1, saved)
    ckpt.restore(live)
    assert_same(lists, saved)


def test_a_rollback_shortens_a_list_of_losses(ckpt):
    state = {"losses": [0.9, torch.tensor(0.8)]}
    ckpt.save(2, state)
    state["losses"] += [0.7, torch.tensor(0.6)]
    ckpt.restore(state)
    assert_same(state, {"losses": [0.9, torch.tensor(0.8)]})


class MasterWeights(torch.optim.Optimizer):
    """Keeps fp32 state for bf16 parameters, which torch's own `load_state_dict` would round."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state["master"] = parameter.float()
                state["moments"] = [torch.zeros_like(state["master"])]
                state["signs"] = torch.zeros_like(parameter, dtype=torch.int8)
            state["moments"][0].lerp_(parameter.grad.float(), 0.1)
            state["signs"] += parameter.grad > 0
            parameter.copy_(state["master"].sub_(state["moments"][0], alpha=0.01))


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.oldest
def test_fp32_moments_for_bf16_parameters(ckpt, steps_before):
    def make(seed):
        model = small_model(seed).bfloat16()
        state = {"model": model, "optimizer": MasterWeights(model.parameters())}
        train(state, steps_before)
        return state

    restored = assert_continues_exactly(ckpt, make)
    assert all(s["master"].dtype == torch.float32 for s in restored["optimizer"].state.values())


@pytest.mark.parametrize("order", list(itertools.permutations(["model", "optimizer", "scheduler"])))
def test_objects_in_any_order(ckpt, order):
    def make(seed):
        state = make_trainer(seed)
        return {key: state[key] for key in (order if seed else reversed(order))}

    assert_continues_exactly(ckpt, make)


def test_a_scheduler_that_has_seen_no_metric(ckpt):
    def make():
        optimizer = torch.optim.SGD(small_model(0).parameters(), 0.1)
        return {"scheduler": ReduceLROnPlateau(optimizer, patience=0), "optimizer": optimizer}

    saved, live = make(), make()
    for loss in (1.0, 2.0):
        saved["scheduler"].step(loss)
    ckpt.save(1, saved)
    ckpt.restore(live)
    assert_same(snapshot(live), snapshot(saved))
    assert live["scheduler"].optimizer.param_groups[0]["lr"] == pytest.approx(0.01)

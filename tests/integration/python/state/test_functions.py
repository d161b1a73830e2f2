"""Functions in a state are recorded by name. They never stop a save or replace a live one."""

import argparse
import functools
import io
import pickle

import pytest
import torch
from state_support import (
    assert_continues_exactly,
    assert_stock_call_fails,
    checkpoint_warnings,
    round_trip,
    small_model,
)
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, SequentialLR, StepLR

import ckptd


class KeepsItsFunction(LRScheduler):
    """As most hand-written schedulers do, so that the function is in its state dict."""

    def __init__(self, optimizer, factor):
        self.factor = factor
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.factor(self.last_epoch) for rate in self.base_lrs]


SCHEDULERS = {
    "lambda": LambdaLR,
    "partial": lambda optimizer, decay: LambdaLR(optimizer, functools.partial(decay)),
    "cyclic": lambda optimizer, decay: CyclicLR(optimizer, 0.01, 0.1, 2, scale_fn=decay),
    "own": KeepsItsFunction,
    "nested": lambda optimizer, decay: SequentialLR(
        optimizer, [StepLR(optimizer, 1), KeepsItsFunction(optimizer, decay)], [2]
    ),
}


def make_collate(padding=0):
    def collate(rows):
        return [*rows, padding]

    return collate


def make_trainer(seed, scheduler="own"):
    rate = 0.9

    def decay(step):
        return rate**step

    model = small_model(seed)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = SCHEDULERS[scheduler](optimizer, decay)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: make_trainer(0, "lambda")["scheduler"], id="scheduler"),
        pytest.param(lambda: make_trainer(0)["scheduler"].state_dict(), id="state-dict"),
        pytest.param(lambda: {"collate_fn": make_collate()}, id="hyperparameters"),
    ],
)
def test_torch_save_fails_on_a_local_function(make):
    value, errors = make(), (pickle.PicklingError, AttributeError)
    assert_stock_call_fails(lambda: torch.save(value, io.BytesIO()), errors, "local")


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_scheduler_on_a_closure_continues_exactly(ckpt, scheduler):
    with checkpoint_warnings() as texts:
        assert_continues_exactly(ckpt, lambda seed: make_trainer(seed, scheduler))
    assert len(texts) <= 1


def test_one_warning_however_many_functions_and_saves(ckpt):
    state = {"hparams": {"collate_fn": make_collate()}, **make_trainer(0)}
    with checkpoint_warnings() as texts:
        ckpt.prepare(state)
        for step in range(3):
            ckpt.save(step, state).wait()
        ckpt.restore(state)
    assert len(texts) == 1
    assert "hparams/collate_fn" in texts[0]


@pytest.mark.usefixtures("warnings_allowed")
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (make_collate(), "collate"),
        (lambda rows: rows, "lambda"),
        (functools.partial(make_collate, 1), "make_collate"),
        (argparse.ArgumentParser().parse_args, "parse_args"),
        (torch.nn.functional.gelu, "gelu"),
        (len, "len"),
        (torch.optim.AdamW, "AdamW"),
    ],
    ids=["closure", "lambda", "partial", "method", "torch", "builtin", "class"],
)
def test_load_gives_a_placeholder_with_the_name(ckpt, run, function, name):
    loaded = round_trip(ckpt, run, {"function": function, "rate": 0.1})
    assert isinstance(loaded["function"], ckptd.Placeholder)
    assert name in loaded["function"].name
    assert loaded["rate"] == 0.1
    with pytest.raises((TypeError, ckptd.Error)):
        loaded["function"]([])
    assert round_trip(ckpt, run, loaded)["function"].name == loaded["function"].name


@pytest.mark.usefixtures("warnings_allowed")
@pytest.mark.parametrize(
    "hold",
    [
        pytest.param(lambda function, rate: {"collate_fn": function, "rate": rate}, id="dict"),
        pytest.param(lambda function, rate: [function, rate], id="list"),
        pytest.param(lambda function, rate: (function, rate), id="tuple"),
        pytest.param(lambda function, rate: {"a": [{"f": function}], "rate": rate}, id="nested"),
        pytest.param(lambda function, rate: argparse.Namespace(f=function, r=rate), id="namespace"),
    ],
)
def test_restore_keeps_the_live_function_and_takes_the_values_beside_it(ckpt, hold):
    ckpt.save(1, {"hparams": hold(make_collate(0), 0.5)})
    collate = make_collate(1)
    live = {"hparams": hold(collate, 0.1)}
    ckpt.restore(live)
    assert live == {"hparams": hold(collate, 0.5)}


@pytest.mark.usefixtures("warnings_allowed")
def test_a_job_that_had_changed_to_another_function_does_not_go_on_with_the_first(ckpt, run):
    ckpt.save(1, {"activation": torch.nn.functional.gelu, "rate": 0.5}).wait()
    live = {"activation": torch.nn.functional.silu, "rate": 0.1}
    with pytest.raises(ckptd.MismatchError, match=r"'activation': saved as .*gelu.*allow_pickle"):
        ckpt.restore(live)
    with ckptd.Checkpointer(run, allow_pickle=True) as trusting:
        trusting.restore(live)
    assert live == {"activation": torch.nn.functional.gelu, "rate": 0.5}


@pytest.mark.usefixtures("warnings_allowed")
def test_a_partial_gets_its_plain_arguments_back(ckpt):
    ckpt.save(1, {"pad": functools.partial(make_collate, padding=3)})
    ckpt.restore(live := {"pad": functools.partial(make_collate, padding=0)})
    assert live["pad"]()([]) == [3]

"""What `Accelerator.prepare` returns is saved as it is handed over."""

import io
import pickle

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from state_support import (
    assert_continues_exactly,
    assert_same,
    assert_stock_call_fails,
    round_trip,
    small_model,
    snapshot,
    train,
)
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, StepLR

import ckptd

SCHEDULERS = {
    "step": lambda optimizer: StepLR(optimizer, 2),
    "lambda": lambda optimizer: LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one-cycle": lambda optimizer: OneCycleLR(optimizer, 0.1, total_steps=20),
}


@pytest.fixture(autouse=True)
def forget_the_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def plain(seed, scheduler="step", kind=torch.optim.AdamW):
    model = small_model(seed)
    optimizer = kind(model.parameters(), lr=0.1)
    return {"model": model, "optimizer": optimizer, "scheduler": SCHEDULERS[scheduler](optimizer)}


def prepared(seed, *arguments, **options):
    state = plain(seed, *arguments)
    wrapped = Accelerator(cpu=True, **options).prepare(*state.values())
    return dict(zip(state, wrapped, strict=True))


def scheduled_after_preparing(seed):
    model = small_model(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    model, optimizer = Accelerator(cpu=True).prepare(model, optimizer)
    return {"model": model, "optimizer": optimizer, "scheduler": StepLR(optimizer, 2)}


def test_torch_save_fails_on_the_wrapped_optimizer():
    optimizer = scheduled_after_preparing(0)["optimizer"]
    errors = (pickle.PicklingError, AttributeError)
    assert_stock_call_fails(lambda: torch.save(optimizer, io.BytesIO()), errors, "pickle")


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_fresh_prepared_trainer_continues_exactly(ckpt, scheduler):
    assert_continues_exactly(ckpt, lambda seed: prepared(seed, scheduler))


def test_with_the_scheduler_attached_to_the_wrapper(ckpt):
    assert_continues_exactly(ckpt, scheduled_after_preparing)


def test_with_mixed_precision(ckpt):
    assert_continues_exactly(ckpt, lambda seed: prepared(seed, mixed_precision="bf16"))


@pytest.mark.parametrize("makers", [(prepared, plain), (plain, prepared)])
def test_prepared_and_plain_trainers_read_each_other(ckpt, makers):
    assert_continues_exactly(ckpt, lambda seed: makers[seed](seed))


def test_load_gives_the_state_dicts(ckpt, run):
    state = prepared(0)
    train(state, 2)
    assert_same(round_trip(ckpt, run, state), snapshot(state))


def test_the_wrapper_does_not_hide_another_kind_of_optimizer(ckpt):
    ckpt.save(1, prepared(0))
    with pytest.raises(ckptd.MismatchError, match="optimizer"):
        ckpt.restore(prepared(0, "step", torch.optim.SGD))


def test_prepare_sees_the_moments_to_come_through_the_wrapper(ckpt):
    assert ckpt.prepare(prepared(0)).future_bytes == ckpt.prepare(plain(0)).future_bytes > 0

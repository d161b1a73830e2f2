"""Helpers that know nothing of how ckptd encodes a state."""

import contextlib
import copy
import struct
import warnings
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn

import ckptd

INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)


def round_trip(ckpt, run, state):
    ckpt.save(1, state).wait()
    return ckptd.load(run)


def stored_bytes(run):
    return sum(path.stat().st_size for path in run.glob("*-step-*/*"))


@contextlib.contextmanager
def checkpoint_warnings():
    """Yields a list, which holds the text of every warning from ckptd once the block ends."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(w.message) for w in caught if issubclass(w.category, ckptd.CheckpointWarning)]


def assert_stock_call_fails(call, errors, match):
    try:
        call()
    except errors as error:
        failure = error
    else:
        pytest.skip("the stock call no longer fails on this input in the installed version")
    assert match in str(failure).lower()


def assert_refused(ckpt, run, state, *phrases):
    """At the call, by both `prepare` and `save`, with nothing written and no harm done."""
    for call in (ckpt.prepare, lambda state: ckpt.save(1, state)):
        with pytest.raises(ckptd.UnsavableError) as raised:
            call(state)
        for phrase in phrases:
            assert phrase in str(raised.value)
    ckpt.wait()
    assert ckptd.steps(run) == []
    assert round_trip(ckpt, run, {"fine": 1}) == {"fine": 1}
    return str(raised.value)


def is_accepted(ckpt, state, key_path):
    """Saves the state as step 1, or checks that the refusal names the key."""
    try:
        ticket = ckpt.save(1, state)
    except ckptd.UnsavableError as error:
        refusal = str(error)
    else:
        ticket.wait()
        return True
    assert key_path in refusal
    return False


def _bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.dtype == torch.complex128:
        tensor = torch.view_as_real(tensor)
    return tensor.view(INTEGERS_BY_SIZE[tensor.element_size()]).numpy().tobytes()


def _describe_quantized(tensor):
    if tensor.qscheme() == torch.per_tensor_affine:
        mapping = (tensor.q_scale(), tensor.q_zero_point())
    else:
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        mapping = (scales, zeros, tensor.q_per_channel_axis())
    return describe((str(tensor.qscheme()), mapping, tensor.int_repr()))


def _describe_tensor(tensor):
    if tensor.is_quantized:
        return _describe_quantized(tensor)
    if tensor.layout == torch.strided:
        return _bits(tensor)
    if tensor.layout == torch.sparse_coo:
        return describe((tensor.is_coalesced(), tensor._indices(), tensor._values()))
    if tensor.layout in COMPRESSED_ROWS:
        return describe((tensor.crow_indices(), tensor.col_indices(), tensor.values()))
    return describe((tensor.ccol_indices(), tensor.row_indices(), tensor.values()))


def describe(value):
    """Plain data that is equal for two values if they are equal in type, order and bits."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        return kind, value.dtype, value.shape, value.layout, _describe_tensor(value)
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        factory = value.default_factory if isinstance(value, defaultdict) else None
        metadata = describe(getattr(value, "__dict__", {}).get("_metadata"))
        return kind, factory, metadata, [(describe(k), describe(v)) for k, v in value.items()]
    if isinstance(value, list | tuple | deque):
        return kind, getattr(value, "maxlen", None), [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return kind, sorted(repr(describe(item)) for item in value)
    if isinstance(value, float | complex):
        return kind, struct.pack("dd", value.real, value.imag)
    return kind, value


def assert_same(actual, expected):
    assert describe(actual) == describe(expected)


def snapshot(state):
    """A deep copy, with each object's state dict in its place."""
    return copy.deepcopy(
        {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}
    )


def small_model(seed, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def train(state, steps):
    """On inputs that depend on no generator."""
    weight = next(state["model"].parameters())
    for _ in range(steps):
        inputs = torch.arange(24.0).sin().view(6, 4).to(weight.dtype)
        state["model"](inputs).sub(1).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        if "scheduler" in state:
            state["scheduler"].step()


def assert_continues_exactly(ckpt, make_trainer):
    """A trainer from another seed, once restored, takes the same steps as the one that saved."""
    first = make_trainer(0)
    train(first, 3)
    ckpt.save(3, first)
    train(first, 4)
    second = make_trainer(1)
    assert ckpt.restore(second) == 3
    train(second, 4)
    for key in ("model", "optimizer"):
        assert_same(second[key].state_dict(), first[key].state_dict())
    return second

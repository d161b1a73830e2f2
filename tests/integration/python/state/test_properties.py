"""Whatever `save` accepts comes back equal in type, order and bits, from `load` and `restore`."""

import argparse
import dataclasses
import enum
import itertools
import pathlib
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from python_support import assert_same

import ckptd
from ckptd import _native

pytestmark = pytest.mark.slow

Pair = ckptd.register(namedtuple("Pair", "left right"))
Colour = ckptd.register(enum.Enum("Colour", "RED GREEN"))


@ckptd.register
@dataclasses.dataclass
class Holder:
    item: object


@st.composite
def tensors(draw):
    dtype = getattr(torch, draw(st.sampled_from(_native.DTYPES[2:])))
    shape = draw(st.lists(st.integers(1, 3), max_size=3))
    size_bytes = torch.Size(shape).numel() * dtype.itemsize
    data = bytearray(draw(st.binary(min_size=size_bytes, max_size=size_bytes)))
    tensor = torch.frombuffer(data, dtype=torch.uint8).clone().view(dtype).reshape(shape)
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[:: draw(st.integers(1, 2))][draw(st.integers(0, 1)) :] if shape else tensor


def pairs(keys, values):
    return st.dictionaries(keys, values, max_size=4)


TEXT = st.text(st.characters(exclude_categories=()), max_size=8)
KEYS = st.recursive(
    st.one_of(
        *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), TEXT),
        *(st.binary(max_size=8), st.sampled_from(Colour), st.sampled_from(("0", "a/b", "%"))),
    ),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3),
    max_leaves=3,
)
DTYPES = numpy_st.scalar_dtypes() | numpy_st.unicode_string_dtypes() | numpy_st.array_dtypes()
ARRAYS = numpy_st.arrays(DTYPES, numpy_st.array_shapes(min_dims=0, min_side=0, max_side=3))
LEAVES = st.one_of(
    *(KEYS, st.floats(), st.complex_numbers(), st.integers(-(2**200), 2**200), tensors()),
    *(ARRAYS, ARRAYS.map(np.transpose), numpy_st.scalar_dtypes().flatmap(numpy_st.from_dtype)),
    *(st.binary().map(bytearray), st.binary().map(lambda data: data * 300), st.sets(KEYS)),
    *(st.builds(range, st.integers(), st.integers()), st.builds(pathlib.Path, TEXT)),
    *(st.datetimes(), st.timedeltas(), st.fractions(), st.uuids()),
    st.sampled_from((torch.bfloat16, torch.device("cuda:3"), torch.Size([2]), np.dtype(">i2"))),
)


def containers(inner):
    items, fields = st.lists(inner, max_size=4), pairs(st.sampled_from("abc"), inner)
    return st.one_of(
        *(items, items.map(tuple), st.builds(deque, items, st.none() | st.integers(0, 5))),
        *(pairs(KEYS, inner), pairs(KEYS, inner).map(OrderedDict)),
        pairs(KEYS, st.integers()).map(Counter),
        st.builds(defaultdict, st.sampled_from((None, list, int)), pairs(KEYS, inner)),
        fields.map(lambda found: argparse.Namespace(**found)),
        fields.map(lambda found: types.SimpleNamespace(**found)),
        *(st.builds(Pair, inner, inner), st.builds(Holder, inner)),
    )


def blank(value):
    """Wipes the arrays, lists and sets of a loaded tree, so that a restore has to refill them."""
    if isinstance(value, torch.Tensor):
        value.untyped_storage().fill_(0)
    elif isinstance(value, np.ndarray):
        value[...] = np.zeros((), value.dtype)
    elif isinstance(value, set | bytearray):
        value.clear()
    elif isinstance(value, dict | list | tuple | deque):
        for item in value.values() if isinstance(value, dict) else value:
            blank(item)
        if isinstance(value, list | deque) and value:
            value.pop()
    elif isinstance(value, Holder | argparse.Namespace | types.SimpleNamespace):
        blank(vars(value))


def test_generated_states_come_back_the_same(run):
    steps = itertools.count()

    @seed(0)
    @settings(max_examples=150, deadline=None, database=None, suppress_health_check=[*HealthCheck])
    @given(st.lists(st.recursive(LEAVES, containers, max_leaves=12), min_size=3, max_size=3))
    def check(items):
        state = {"items": items}
        ckpt.save(next(steps), state).wait()
        loaded = ckptd.load(run)
        assert_same(loaded, state)
        blank(loaded)
        for live in (loaded, {"items": None}):
            ckpt.restore(live)
            assert_same(live, state)

    with ckptd.Checkpointer(run, keep_last=1) as ckpt:
        check()

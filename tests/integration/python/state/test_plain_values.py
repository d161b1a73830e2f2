"""Keys, containers, numbers, NumPy values and generators come back with their types."""

import random
import struct
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from state_support import assert_same, describe, is_accepted, round_trip
from torch import nn

import ckptd

KEYS = {
    "not-strings": [3, -1, 2**80, 0.5, float("inf"), None, True, b"k", (), (1, ("a", None))],
    "alike-as-text": [1, "1", "01", 1.5, "1.5", None, "None", b"a", "a", "b'a'", (1, 2), "(1, 2)"],
    "frozen-and-typed": [frozenset({1, 2}), frozenset(), torch.float16, np.int64(7), 2j],
    "paths": ["", ".", "..", "/", "//", "a/", "/a", "../../x", "a\\b", "%", "%2F", "%25", "~0"],
    "control": ["\0", "a\0b", "a\0c", "\n", "\r\n", "\t", " ", '"', "\x7f", "\ud800", "\ufeff"],
    "unicode": ["\u00e9", "e\u0301", "É", "权重", "🙂", "\u202e", "\uffff"],
    "reserved-looking": ["_metadata", "__class__", "state_dict", "%structure", "tensor", "%root"],
    "long": ["k" * 100_000, "k" * 100_000 + "2", "/" * 5000],
}


@pytest.mark.parametrize("name", KEYS)
def test_keys_keep_their_type_and_order(ckpt, run, name):
    def make(offset):
        tensors = {key: torch.tensor(i + offset) for i, key in enumerate(KEYS[name])}
        return {"tensors": tensors, "plain": {key: i + offset for i, key in enumerate(KEYS[name])}}

    saved, live = make(0), make(100)
    assert_same(round_trip(ckpt, run, saved), saved)
    ckpt.restore(live)
    assert_same(live, saved)


def test_key_paths_that_collide_once_flattened(ckpt, run):
    def make(offset):
        values = (torch.tensor(offset + i) for i in range(100))
        state = {f"a{mark}b": next(values) for mark in "./_:"}
        state |= {"a": {"b": next(values)}, ("a", "b"): next(values), "l/0": next(values)}
        return state | {"l": [next(values)], "l.0": next(values), "": {"": next(values)}}

    saved, live = make(0), make(100)
    assert_same(round_trip(ckpt, run, saved), saved)
    ckpt.restore(live)
    assert_same(live, saved)


def test_tensors_go_to_their_keys_when_the_live_order_differs(ckpt):
    keys = [(0, 1), (1, 0), None, 0.5, "a"]
    saved = {key: torch.tensor(i) for i, key in enumerate(keys)}
    live = {key: torch.tensor(-1) for key in reversed(keys)}
    ckpt.save(1, saved)
    ckpt.restore(live)
    assert_same([live[key] for key in keys], list(saved.values()))


NUMPY_DTYPES = [*"?bBhHiIlLefdgFDG", ">i4", ">f8", "M8[ns]", "m8[s]", "S3", "U3"]
GRID = np.arange(24.0).reshape(2, 3, 4)
VALUES = {
    "tuples": [(), (1,), ((), [()]), (torch.ones(2), "a")],
    "sets": [set(), {1, "1", (2, 3), None, b"x"}, frozenset({frozenset({1.5})})],
    "counter": [Counter(), Counter("mississippi"), Counter({30: 0, 10: -2})],
    "ordered": [OrderedDict(z=1, a=OrderedDict(y=2, b=3))],
    "defaultdict": [defaultdict(kind, a=kind()) for kind in (list, dict, set, int, float, str)]
    + [defaultdict(None, a=1)],
    "integers": [0, True, 2**53 + 1, 2**63, -(2**63) - 1, 2**64, 2**128 - 1, -(7**20_000)],
    "floats": [1.0, -0.0, 0.1 + 0.2, 5e-324, 1.7976931348623157e308, float("inf"), -float("inf")],
    "nan": [float("nan"), *struct.unpack(">2d", bytes.fromhex("fff80000000abcde7ff0000000000001"))],
    "complex": [1j, complex(-0.0, float("nan"))],
    "text": ["", "NaN", "1", "\0", "\udc80🙂", "x" * 2**20],
    "bytes": [b"", b"\0\xff", bytearray(b"abc"), random.Random(0).randbytes(2**20)],
    "numpy-scalars": [np.ones(1).astype(dtype)[0] for dtype in NUMPY_DTYPES],
    "numpy-twin-integers": [np.longlong(5), np.ulonglong(5)],
    "numpy-extremes": [np.uint64(2**64 - 1), np.float32("nan"), np.datetime64("NaT", "s")],
    "numpy-arrays": [GRID.astype(dtype) for dtype in NUMPY_DTYPES],
    "numpy-views": [GRID.T, GRID[::-1, :, ::-2], np.asfortranarray(GRID), GRID[:0], np.array(2.5)],
    "numpy-read-only": [np.broadcast_to(GRID[0, 0], (5, 4)), np.frombuffer(b"abcd", np.uint8)],
    "numpy-records": [np.array([(1, 2.5, b"ab")], [("n", "i2"), ("x", "f8"), ("s", "S2")])],
}


@pytest.mark.parametrize("name", VALUES)
def test_values_keep_their_type_and_bits(ckpt, run, name):
    saved = dict(enumerate(VALUES[name]))
    assert_same(round_trip(ckpt, run, saved), saved)
    live = dict.fromkeys(saved)
    ckpt.restore(live)
    assert_same(live, saved)


def test_numpy_arrays_are_restored_in_place_and_loaded_writable(ckpt, run):
    loaded = round_trip(ckpt, run, [GRID, GRID[0].T])
    assert all(array.flags.writeable for array in loaded)
    whole, turned = np.zeros_like(GRID), np.zeros((3, 4))
    ckpt.restore([whole, turned.T])
    assert_same([whole, turned], [GRID, GRID[0]])


@pytest.mark.parametrize(
    "array",
    [np.array([{"a": 1}, None]), np.ma.masked_array([1, 2], [True, False])],
    ids=["objects", "masked"],
)
def test_a_numpy_array_that_is_more_than_its_buffer_is_whole_or_refused(ckpt, run, array):
    if is_accepted(ckpt, {"stats": [array]}, "stats/0"):
        (loaded,) = ckptd.load(run)["stats"]
        assert (type(loaded), loaded.tolist()) == (type(array), array.tolist())


@pytest.mark.usefixtures("warnings_allowed")
def test_a_live_defaultdict_keeps_its_own_factory(ckpt):
    ckpt.save(1, {"best": defaultdict(lambda: 9.0, loss=0.5)})
    live = {"best": defaultdict(lambda: 9.0, stale=1.0)}
    ckpt.restore(live)
    assert dict(live["best"]) == {"loss": 0.5}
    assert live["best"]["other"] == 9.0


def test_a_module_is_told_the_version_that_was_saved(ckpt, run):
    class Versioned(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.version_seen = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    saved, live = (nn.Sequential(Versioned(1, 1)) for _ in range(2))
    saved[0]._version, live[0]._version = 7, 8
    assert round_trip(ckpt, run, [saved])[0]._metadata == saved.state_dict()._metadata
    ckpt.restore([live])
    assert live[0].version_seen == 7


def numpy_generator(bits):
    return lambda seed: np.random.Generator(bits(seed)), lambda g: g.random(3, np.float32).tolist()


# How to make one, and how to draw from it. The draws leave half a value cached where they can.
GENERATORS = {
    "python": (random.Random, lambda g: g.gauss(0, 1)),
    "numpy-legacy": (np.random.RandomState, lambda g: g.randn()),
    "pcg64": numpy_generator(np.random.PCG64),
    "mt19937": numpy_generator(np.random.MT19937),
    "philox": numpy_generator(np.random.Philox),
    "sfc64": numpy_generator(np.random.SFC64),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g: torch.randn(1, generator=g).item(),
    ),
}


def state_of(generator):
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generators_state_as_its_library_gives_it(ckpt, run, name):
    make, draw = GENERATORS[name]
    generator = make(0)
    draw(generator)
    saved, live = {"state": state_of(generator)}, {"state": state_of(make(1))}
    assert describe(live) != describe(saved)
    assert_same(round_trip(ckpt, run, saved), saved)
    ckpt.restore(live)
    assert_same(live, saved)


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_itself_goes_on_with_the_same_numbers(ckpt, run, name):
    make, draw = GENERATORS[name]
    saved, live = make(0), make(1)
    draw(saved)
    loaded = round_trip(ckpt, run, {"generator": saved})["generator"]
    ckpt.restore({"generator": live})
    assert type(loaded) is type(saved)
    assert draw(live) == draw(loaded) == draw(saved)

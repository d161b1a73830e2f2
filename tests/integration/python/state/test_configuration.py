"""Hyperparameters: what a default `save` accepts, a default `load` returns."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import importlib
import re
import sys
import threading
import types
import typing
import uuid
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from state_support import assert_refused, assert_same, is_accepted, round_trip

import ckptd

KNOWN = {
    "namespace": argparse.Namespace(lr=0.1, out=Path("a"), inner=argparse.Namespace(betas=(1, 2))),
    "path": [Path("/data/ü b"), Path(), Path("../\udcff"), PurePosixPath("a/b")],
    "dtype": [torch.bfloat16, torch.qint8, torch.bool],
    "device": [torch.device(name) for name in ("cpu", "cuda", "cuda:3", "meta")],
    "size": [torch.Size([]), torch.Size([2, 0, 3])],
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_types_are_rebuilt(ckpt, run, name):
    saved, live = {"value": KNOWN[name]}, {"value": None}
    assert_same(round_trip(ckpt, run, saved), saved)
    ckpt.restore(live)
    assert_same(live, saved)


class Phase(enum.Enum):
    WARMUP = "warm"
    DECAY = "decay"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Parts(enum.Flag):
    WEIGHTS = 1
    BIASES = 2


class Strategy(str, enum.Enum):
    STEPS = "steps"
    EPOCH = "epoch"


class Best(typing.NamedTuple):
    step: int
    phase: Phase


Span = collections.namedtuple("Span", "start stop")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    rate: float


@dataclasses.dataclass
class Progress:
    best: Best
    settings: list[Frozen]
    tokens: int = dataclasses.field(init=False, default=0)


def progress(step, phase):
    value = Progress(Best(step, phase), [Frozen(step / 2)])
    value.tokens = 1000 * step
    return value


# The saved value, and the live one.
OWN = {
    "enum": (Phase.DECAY, Phase.WARMUP),
    "int-enum": (Level.HIGH, Level.LOW),
    "str-enum": (Strategy.EPOCH, Strategy.STEPS),
    "flags": (Parts.WEIGHTS | Parts.BIASES, Parts(0)),
    "namedtuple": (Span(1, 5), Span(0, 0)),
    "typed-namedtuple": (Best(9, Phase.DECAY), Best(0, Phase.WARMUP)),
    "frozen-dataclass": (Frozen(0.5), Frozen(0.1)),
    "nested-dataclass": (progress(9, Phase.DECAY), progress(0, Phase.WARMUP)),
}


@pytest.mark.parametrize("name", OWN)
def test_a_users_type_is_rebuilt_from_the_live_object(ckpt, name):
    saved, fresh = OWN[name]
    ckpt.save(1, {"value": saved, "config": {"inside": [saved]}})
    live = {"value": fresh, "config": {"inside": [fresh]}}
    ckpt.restore(live)
    for restored in (live["value"], live["config"]["inside"][0]):
        assert (restored, repr(restored)) == (saved, repr(saved))


@pytest.mark.parametrize("name", OWN)
def test_without_one_it_loads_as_plain_data_that_can_be_saved_again(ckpt, run, name):
    saved, fresh = OWN[name]
    loaded = round_trip(ckpt, run, {"value": saved})
    assert isinstance(loaded["value"], ckptd.Record)
    assert loaded["value"].class_name.endswith(type(saved).__name__)
    ckpt.save(2, loaded)
    live = {"value": fresh}
    assert ckpt.restore(live) == 2
    assert repr(live["value"]) == repr(saved)


def test_the_plain_data_has_every_field(ckpt, run):
    (loaded,) = round_trip(ckpt, run, [progress(9, Phase.DECAY)])
    assert list(loaded) == ["best", "settings", "tokens"]
    assert (loaded["best"]["step"], loaded["settings"][0]["rate"]) == (9, 4.5)
    assert loaded["tokens"] == 9000


def test_enums_as_keys(ckpt):
    ckpt.save(1, {phase: torch.tensor(i) for i, phase in enumerate(Phase)})
    live = {phase: torch.tensor(-1) for phase in Phase}
    ckpt.restore(live)
    assert_same(live, {Phase.WARMUP: torch.tensor(0), Phase.DECAY: torch.tensor(1)})


@pytest.mark.parametrize("hold", [Frozen, lambda t: Span(t, 0), lambda t: argparse.Namespace(t=t)])
def test_a_tensor_inside_is_restored_in_place(ckpt, hold):
    ckpt.save(1, {"value": hold(torch.ones(3))})
    tensor = torch.zeros(3)
    ckpt.restore({"value": hold(tensor)})
    assert_same(tensor, torch.ones(3))


def test_a_namespace_that_others_refer_to_is_refilled(ckpt):
    ckpt.save(1, {"args": argparse.Namespace(epoch=3)})
    args = argparse.Namespace(epoch=0)
    ckpt.restore({"args": args})
    assert args.epoch == 3


def test_loading_does_not_import_the_module_of_a_saved_type(ckpt, run, tmp_path, monkeypatch):
    source = "import dataclasses\n@dataclasses.dataclass\nclass Settings:\n    rate: float\n"
    (tmp_path / "trainer_settings.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    ckpt.save(1, [importlib.import_module("trainer_settings").Settings(0.5)]).wait()
    del sys.modules["trainer_settings"]
    assert dict(ckptd.load(run)[0]) == {"rate": 0.5}
    assert "trainer_settings" not in sys.modules


def make_config(rate):
    layers = [{"width": 8}, {"width": "${model.layers[0].width}"}]
    return OmegaConf.create(
        {"rate": rate, "min_rate": "${rate}", "out": "???", "model": {"layers": layers}}
        | {"home": "${oc.env:NOT_SET_ANYWHERE}", "data": Path("/data"), 3: None}
    )


def as_written(config):
    return OmegaConf.to_container(config, resolve=False)


@pytest.mark.parametrize("read_only", [False, True])
def test_an_omegaconf_is_restored_with_its_interpolations(ckpt, read_only):
    saved, live = make_config(0.5), {"config": make_config(0.1), "list": OmegaConf.create([0])}
    OmegaConf.set_struct(live["config"], read_only)
    OmegaConf.set_readonly(live["config"], read_only)
    ckpt.save(1, {"config": saved, "list": OmegaConf.create([1, [2]])})
    ckpt.restore(live)
    assert_same(as_written(live["config"]), as_written(saved))
    assert live["config"].min_rate == 0.5
    assert OmegaConf.is_readonly(live["config"]) == read_only
    assert as_written(live["list"]) == [1, [2]]


def test_an_omegaconf_loads_with_nothing_resolved_or_lost(ckpt, run):
    (loaded,) = round_trip(ckpt, run, [make_config(0.5)])
    assert (as_written(loaded) if OmegaConf.is_config(loaded) else loaded) == as_written(
        make_config(0.5)
    )


def test_a_branch_of_an_omegaconf_that_refers_to_its_root(ckpt):
    def branch(width):
        return OmegaConf.create({"rate": 0.5, "model": {"rate": "${rate}", "width": width}}).model

    ckpt.save(1, {"model": branch(8)})
    live = {"model": branch(4)}
    ckpt.restore(live)
    assert (live["model"].rate, live["model"].width) == (0.5, 8)


class Rate(float):
    pass


class Attributes(dict):
    __getattr__ = dict.__getitem__


NEIGHBOURS = [
    types.SimpleNamespace(rate=0.1),
    datetime.datetime(2024, 2, 29, 1, 2, 3, 4, datetime.timezone.utc),
    datetime.timedelta(minutes=30),
    decimal.Decimal("0.10"),
    fractions.Fraction(1, 3),
    uuid.UUID(int=7),
    re.compile("q_proj|v_proj", re.IGNORECASE),
    range(1, 9, 2),
    slice(1, None),
    collections.deque([1, 2], maxlen=5),
    types.MappingProxyType({"a": 1}),
    np.dtype(">f4"),
    torch.channels_last,
    torch.strided,
    torch.__version__,
    Rate(0.5),
    Attributes(rate=0.5),
]


@pytest.mark.parametrize("value", NEIGHBOURS, ids=lambda value: type(value).__name__)
def test_another_type_comes_back_or_is_refused_at_the_call(ckpt, run, value):
    if is_accepted(ckpt, {"config": {"value": value}}, "config/value"):
        loaded = ckptd.load(run)["config"]["value"]
        if isinstance(loaded, ckptd.Record):
            assert loaded.class_name.endswith(type(value).__name__)
        else:
            assert_same(loaded, value)
        live = {"config": {"value": value}}
        ckpt.restore(live)
        assert_same(live["config"]["value"], value)


class Tokenizer:
    def __init__(self, words):
        self.words = words


@pytest.mark.parametrize(
    "value",
    [Tokenizer([]), threading.Lock(), (i for i in ()), sys.__stderr__],
    ids=["object", "lock", "generator", "file"],
)
def test_the_rest_is_refused_with_its_key_path_and_a_remedy(ckpt, run, value):
    state = {"args": argparse.Namespace(parts=[Frozen(value)])}
    assert_refused(ckpt, run, state, "args/parts/0/rate", type(value).__name__, "ckptd.register")


def test_registering_is_a_remedy(ckpt, run):
    class Vocabulary(Tokenizer):
        pass

    ckptd.register(Vocabulary, lambda value: value.words, Vocabulary)
    live = {"value": None}
    loaded = round_trip(ckpt, run, {"value": Vocabulary(["a", torch.ones(2)])})
    ckpt.restore(live)
    for state in (loaded, live):
        assert type(state["value"]) is Vocabulary
        assert_same(state["value"].words, ["a", torch.ones(2)])


def test_pickle_is_a_remedy_only_if_allowed_at_both_ends(run):
    with ckptd.Checkpointer(run, allow_pickle=True) as ckpt:
        ckpt.save(1, {"tokenizer": Tokenizer(["a"]), "step": 1})
    assert ckptd.load(run, allow_pickle=True)["tokenizer"].words == ["a"]
    with pytest.raises(ckptd.Error, match="allow_pickle"):
        ckptd.load(run)
    live = {"tokenizer": None, "step": 0}
    with ckptd.Checkpointer(run) as ckpt, pytest.raises(ckptd.Error, match="allow_pickle"):
        ckpt.restore(live)
    assert live == {"tokenizer": None, "step": 0}
    with ckptd.Checkpointer(run, allow_pickle=True) as ckpt:
        ckpt.restore(live)
    assert live["tokenizer"].words == ["a"]

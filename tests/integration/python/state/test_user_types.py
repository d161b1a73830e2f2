"""The user's own classes: from the live state, from the registry, as records, or pickled."""

import dataclasses
import enum
import sys
from collections import defaultdict, deque, namedtuple

import pytest
import torch
from python_support import Box, assert_same

import ckptd
from ckptd._state import registry

Phase = enum.Enum("Phase", "WARM_UP DECAY")
Best = namedtuple("Best", "step weights")


@dataclasses.dataclass(frozen=True)
class Result:
    loss: float


@dataclasses.dataclass
class Progress:
    step: int = 0
    phase: Phase = Phase.WARM_UP
    history: list[Result] = dataclasses.field(default_factory=list)
    counts: dict = dataclasses.field(default_factory=dict)


class Words:
    def __init__(self, words):
        self.words = words


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "CLASSES", {})
    monkeypatch.setattr(registry, "CODECS", {})


def progress():
    return Progress(7, Phase.DECAY, [Result(0.5)], {Phase.DECAY: 1})


def test_restore_takes_classes_from_the_live_state_and_its_annotations(ckpt):
    saved = {"progress": progress(), "best": Best(3, torch.ones(2))}
    ckpt.save(1, saved)
    held, weights = Progress(), torch.zeros(2)
    live = {"progress": held, "best": Best(0, weights)}
    ckpt.restore(live)
    assert_same(live, saved)
    assert live["progress"] is held
    assert live["best"].weights is weights


def test_a_dataclass_can_be_the_state(ckpt):
    ckpt.save(1, progress())
    ckpt.restore(live := Progress())
    assert_same(live, progress())


def test_records_keep_the_class_name_and_can_be_saved_again(ckpt, run):
    ckpt.save(1, {"progress": progress()})
    loaded = ckptd.load(run)
    assert loaded["progress"].class_name == f"{__name__}.Progress"
    assert loaded["progress"]["phase"] == {"name": "DECAY", "value": 2}
    ckpt.save(2, loaded)
    for cls in (Progress, Phase, Result):
        ckptd.register(cls)
    assert_same(ckptd.load(run), {"progress": progress()})


def test_a_class_that_changed_is_a_mismatch_before_anything_changes(ckpt):
    ckpt.save(1, {"w": torch.ones(1), "phase": Phase.DECAY, "best": Best(1, None)})
    live = {
        "w": torch.zeros(1),
        "phase": enum.Enum("Phase", "WARM_UP").WARM_UP,
        "best": namedtuple("Best", "step weights loss")(0, None, 0),
    }
    with pytest.raises(ckptd.MismatchError, match=r"(?s)no member 'DECAY'.*'best/loss'"):
        ckpt.restore(live)
    assert not live["w"].any()


def test_one_live_container_in_two_places_takes_neither_value_twice(ckpt):
    ckpt.save(1, saved := {"lists": {"a": [1], "b": [2]}, "two": [Progress(1), Progress(2)]})
    ckpt.restore(live := {"lists": {"a": (shared := []), "b": shared}, "two": [Progress()] * 2})
    assert_same(live, saved)


def test_an_object_is_not_handed_its_own_containers(ckpt):
    class Window(Box):
        def load_state_dict(self, state):
            self.state.clear()
            self.state.extend(state)

    ckpt.save(1, [Window(deque([1, 2])), defaultdict(list, a=[torch.ones(1)])])
    ckpt.restore(live := [Window(deque([9])), defaultdict(list)])
    assert_same([live[0].state, live[1]], [deque([1, 2]), defaultdict(list, a=[torch.ones(1)])])


def test_a_registered_class_is_rebuilt_only_where_it_is_registered(ckpt, run):
    ckptd.register(Words, lambda value: value.words, Words)
    ckpt.save(1, {"words": Words(["a"])})
    ckpt.restore(live := {"words": Words([])})
    assert live["words"].words == ckptd.load(run)["words"].words == ["a"]
    registry.CLASSES.clear()
    assert ckptd.load(run)["words"] == {"value": ["a"]}
    with pytest.raises(ckptd.MismatchError, match=r"'words'.*ckptd\.register"):
        ckpt.restore(live := {"words": None})
    assert live == {"words": None}
    with pytest.warns(ckptd.CheckpointWarning, match="ckptd.register"):
        ckpt.restore(live, strict=False)
    assert live == {"words": {"value": ["a"]}}


def test_a_name_in_a_checkpoint_is_never_imported(ckpt, run):
    ckpt.save(1, [ckptd.Record({"x": 1}, "this.Zen"), ckptd.Placeholder("this.main")])
    record, function = ckptd.load(run)
    assert (record.class_name, function.name) == ("this.Zen", "this.main")
    with pytest.raises(ckptd.UnsupportedError, match="only the name"):
        function()
    assert "this" not in sys.modules


def test_pickle_is_needed_at_both_ends(run):
    state = {"words": Words(["a"]), "n": 1}
    with ckptd.Checkpointer(run, allow_pickle=True) as ckpt:
        ckpt.save(1, state)
        ckpt.restore(live := {"words": Words([]), "n": 0})
    assert live["words"].words == ckptd.load(run, allow_pickle=True)["words"].words == ["a"]
    assert ckptd.load(run, keys=["n"]) == {"n": 1}
    with ckptd.Checkpointer(run) as ckpt:
        for call in (lambda: ckpt.save(2, state), lambda: ckpt.restore(state)):
            with pytest.raises(ckptd.Error, match=r"'words'.*allow_pickle=True"):
                call()
    with pytest.raises(ckptd.UnsupportedError, match="allow_pickle=True"):
        ckptd.load(run)


def test_restore_also_finds_a_class_of_an_imported_module_if_that_runs_no_code(ckpt):
    ckpt.save(1, saved := {"history": [Result(0.5), Phase.DECAY, Best(1, None)]})
    ckpt.restore(live := {"history": []})
    assert_same(live, saved)


class Loud(list):
    made = 0

    def __init__(self, *items):
        Loud.made += 1


def test_a_name_in_a_checkpoint_runs_no_code_of_an_imported_module(ckpt):
    ckpt.save(1, [ckptd.Record([1], f"{__name__}.Loud", "subclass"), ckptd.Placeholder("os.abort")])
    with pytest.raises(ckptd.MismatchError, match=r"(?s)'0'.*Loud.*'1'.*os\.abort"):
        ckpt.restore(live := [None, None])
    assert (live, Loud.made) == ([None, None], 0)


def test_a_class_that_torch_trusts_needs_no_registering(ckpt, run):
    with torch.serialization.safe_globals([Words, Result]):
        ckpt.save(1, {"words": Words(["a"]), "result": Result(0.5)})
        ckpt.restore(live := {"words": None, "result": None})
        for state in (live, ckptd.load(run)):
            assert (state["words"].words, state["result"]) == (["a"], Result(0.5))
    assert ckptd.load(run)["words"] == {"words": ["a"]}


def test_pickle_at_both_ends_brings_back_classes_and_functions(run):
    state = {"progress": progress(), "functions": [torch.relu, torch.nn.functional.gelu, Words]}
    by_name = pytest.warns(ckptd.CheckpointWarning, match="by name only")
    with ckptd.Checkpointer(run, allow_pickle=True) as ckpt, by_name:
        ckpt.save(1, state)
    assert_same(ckptd.load(run, allow_pickle=True), state)

"""States that could be restored wrongly without anyone noticing."""

import dataclasses
import enum
import functools
from collections import defaultdict, deque, namedtuple

import pytest
import torch
from omegaconf import OmegaConf
from python_support import Box, assert_same
from torch import nn
from torch.optim import lr_scheduler

import ckptd


def stepped_adam(width=2, bias=True):
    model = nn.Linear(width, width, bias=bias)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(width)).sum().backward()
    optimizer.step()
    return optimizer


@dataclasses.dataclass
class Progress:
    step: int

    @functools.cached_property
    def tokens(self):
        return self.step * 100


@pytest.mark.parametrize(
    ("options", "message"),
    [({"width": 3}, r"parameter 0 was saved with shape \[2, 2\]"), ({"bias": False}, "groups")],
)
def test_an_optimizers_state_dict_is_checked_before_anything_changes(ckpt, options, message):
    saved = stepped_adam()
    ckpt.save(1, {"w": torch.ones(1), "optimizer": saved.state_dict()})
    live = {"w": torch.zeros(1), "optimizer": stepped_adam(**options)}
    with pytest.raises(ckptd.MismatchError, match=f"'optimizer': .*{message}"):
        ckpt.restore(live)
    assert live["w"] == 0
    live["optimizer"] = torch.optim.Adam(nn.Linear(2, 2).parameters())
    ckpt.restore(live)
    assert_same(live["optimizer"].state_dict()["state"], saved.state_dict()["state"])


def test_a_scheduler_of_another_kind_is_refused(ckpt):
    ckpt.save(1, {"scheduler": lr_scheduler.StepLR(stepped_adam(), 3)})
    live = lr_scheduler.CosineAnnealingLR(stepped_adam(), 9)
    with pytest.raises(ckptd.MismatchError, match="'scheduler': saved from StepLR"):
        ckpt.restore({"scheduler": live})


def test_a_module_that_contains_itself_is_refused(ckpt):
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].parent = model
    with pytest.raises(ckptd.UnsavableError, match=r"'model/0\.parent': .*contains itself"):
        ckpt.save(1, {"model": model})
    shared = nn.Linear(1, 1)
    ckpt.save(1, {"model": nn.Sequential(shared, shared)}).wait()


def test_only_without_strict_does_an_object_come_back_as_its_state_dict(ckpt):
    ckpt.save(1, {"box": Box({"ema": nn.Linear(1, 1)})})
    box = Box({"ema": None})
    with pytest.raises(ckptd.MismatchError, match=r"'box/ema': saved as a .*Linear"):
        ckpt.restore({"box": box})
    assert box.state == {"ema": None}
    with pytest.warns(ckptd.CheckpointWarning, match=r"'box/ema': saved as a .*Linear"):
        ckpt.restore({"box": box}, strict=False)
    assert list(box.state["ema"]) == ["weight", "bias"]


@pytest.mark.parametrize(
    "wrap", [lambda item: defaultdict(list, a=item), lambda item: deque([item], 4)]
)
def test_a_parameter_in_any_container_is_restored_in_place_or_refused(ckpt, wrap):
    ckpt.save(1, {"x": wrap(nn.Parameter(torch.ones(2)))})
    with pytest.raises(ckptd.MismatchError, match=r"saved as float32 \[2\]"):
        ckpt.restore({"x": wrap(nn.Parameter(torch.zeros(3)))})
    parameter = nn.Parameter(torch.zeros(2))
    ckpt.restore({"x": wrap(parameter)})
    assert parameter.tolist() == [1, 1]


def test_a_module_in_a_defaultdict_is_not_dropped(ckpt):
    ckpt.save(1, {"heads": defaultdict(list, a=nn.Linear(1, 1))})
    heads = defaultdict(list, a=nn.Linear(1, 1), b=nn.Linear(1, 1))
    with pytest.raises(ckptd.MismatchError, match="'heads/items/b': in the live state"):
        ckpt.restore({"heads": heads})


def test_a_shared_live_list_does_not_merge_values_that_only_compare_equal(ckpt):
    saved = {"lists": [[0], [0.0], [-0.0], [False]]}
    ckpt.save(1, saved)
    live = {"lists": [[]] * 4}
    ckpt.restore(live)
    assert_same(live, saved)


def test_a_rollback_drops_what_a_dataclass_cached_since(ckpt):
    progress = Progress(1)
    ckpt.save(1, {"progress": progress})
    progress.step = 5
    assert progress.tokens == 500
    ckpt.restore({"progress": progress})
    assert progress.tokens == 100


def test_a_dataclass_as_the_state_gets_its_later_attributes(ckpt):
    saved, live = Progress(1), Progress(0)
    saved.best = 0.25
    ckpt.save(1, saved)
    ckpt.restore(live)
    assert vars(live) == {"step": 1, "best": 0.25}


def test_a_module_in_a_dataclass_attribute_is_not_left_unrestored(ckpt):
    ckpt.save(1, {"progress": Progress(1)})
    live = Progress(0)
    live.ema = nn.Linear(1, 1)
    with pytest.raises(ckptd.MismatchError, match="'progress/ema': in the live state"):
        ckpt.restore({"progress": live})


class Pair(namedtuple("Pair", "best last")):
    pass


class Scores(dict):
    pass


@pytest.mark.parametrize(("value", "name"), [(Pair(1, 2), "note"), (Scores(best=1), "best")])
def test_an_attribute_that_would_be_lost_is_refused(ckpt, value, name):
    setattr(value, name, 7)
    with pytest.raises(ckptd.UnsavableError, match="'x': its type"):
        ckpt.save(1, {"x": value})


def test_a_plain_loader_with_a_generator_goes_on_to_the_next_epochs_order(ckpt):
    def make():
        generator = torch.Generator().manual_seed(0)
        return torch.utils.data.DataLoader(range(32), 32, shuffle=True, generator=generator)

    unbroken, resumed = make(), make()
    list(unbroken)
    with pytest.warns(ckptd.CheckpointWarning, match="position cannot be saved"):
        ckpt.save(1, {"loader": unbroken})
    ckpt.restore({"loader": resumed})
    assert_same(list(resumed), list(unbroken))


class Decay(enum.Enum):
    LINEAR = 1
    COSINE = 2


@dataclasses.dataclass
class Schedule:
    rate: float = 0.1
    decay: Decay = Decay.LINEAR
    marks: list[int] = dataclasses.field(default_factory=lambda: [1, 2, 3])


@dataclasses.dataclass
class Config:
    schedule: Schedule = dataclasses.field(default_factory=Schedule)
    peak: float = "${schedule.rate}"
    name: str = "???"


@pytest.mark.parametrize("marks", [[7], [7, 8, 9, 10]])
@pytest.mark.parametrize("typed", [True, False])
def test_a_nested_omegaconf_is_restored_in_place_with_its_enums(ckpt, typed, marks):
    def make(config):
        return (
            OmegaConf.structured(config) if typed else OmegaConf.create(dataclasses.asdict(config))
        )

    saved = make(Config(Schedule(0.5, Decay.COSINE, marks), name="run"))
    ckpt.save(1, {"config": saved})
    live = make(Config(peak=1.0))
    OmegaConf.set_readonly(live, True)
    schedule = live.schedule
    ckpt.restore({"config": live})
    assert live.schedule is schedule
    assert_same(OmegaConf.to_container(live), OmegaConf.to_container(saved))

"""Values that a stock Lightning checkpoint holds through pickle."""

import dataclasses
import enum
import functools
import sys
import warnings
from argparse import Namespace

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf
from python_support import assert_same
from torch import nn

import ckptd
from ckptd.adapters.lightning import CheckpointIO

from frameworks.lightning.lightning_training import BATCHES, Model, make_trainer, same_weights

either_way = pytest.mark.parametrize("allow_pickle", [True, False])


@pytest.fixture(autouse=True)
def expected_warnings(no_stray_warnings):
    warnings.filterwarnings("ignore", ".*by name only")
    warnings.filterwarnings("ignore", "Checkpoint directory|.*is an instance of `nn.Module`")


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Settings:
    mode: Mode = Mode.FAST


@dataclasses.dataclass
class Head:
    layer: nn.Module


class Counter:
    """It has a state dict, but a stock file holds the object itself."""

    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Tagged(torch.Tensor):
    def __deepcopy__(self, _):  # Lightning copies the state that it gives a callback
        return self.clone()


class Composed(lightning.LightningModule):
    def __init__(self, net, optimizer, extra=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net

    def training_step(self, _):
        return self.net(torch.ones(256)).square().mean()

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters())


class Data(lightning.LightningDataModule):
    def __init__(self, transform):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def train_dataloader(self):
        return BATCHES


class Keeping(lightning.Callback):
    def __init__(self, kept=None):
        self.state = {"kept": [kept]}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


KEPT = {
    "object": Counter(),
    "module": nn.Tanh(),
    "partial": functools.partial(max, 3),
    "method": Counter().state_dict,
    "dataclass": Settings(),
    "tensor subclass": torch.ones(2).as_subclass(Tagged),
}


def composed(extra=None, first=None):
    net = nn.Sequential(first or nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
    if first is None:
        net[2].weight = net[0].weight
    return Composed(net, functools.partial(torch.optim.Adam, lr=0.25), extra)


def fit(run, model, allow_pickle, callbacks=(), epochs=1, data=BATCHES, **resuming):
    saver = ModelCheckpoint(run, save_last=True)
    plugins = [CheckpointIO(allow_pickle=allow_pickle, codec="none")]
    make_trainer([saver, *callbacks], epochs, plugins=plugins).fit(model, data, **resuming)
    return run / "last.ckpt"


@either_way
def test_hyperparameters_are_those_of_a_stock_file(run, allow_pickle):
    plain = {
        "function": torch.relu,
        "class": nn.GELU,
        "settings": Settings(),
        "by mode": {Mode.FAST: (nn.SiLU, 1)},
        "config": OmegaConf.structured(Settings),
        "inner config": OmegaConf.create({"modes": [Mode.FAST]}),
    }
    model = composed(extra := dict(plain))
    extra |= {"head": Head(model.net[2]), "nested": Namespace(layers=(model.net[0],))}
    model.hparams.extra = extra
    path = fit(run, model, allow_pickle, data=Data(nn.Dropout(0.125)))
    assert model.hparams.extra["head"].layer is model.net[2]

    loaded = Composed.load_from_checkpoint(path, weights_only=False)
    extra, net = loaded.hparams.extra, loaded.net
    assert same_weights(loaded, model.state_dict())
    assert loaded.configure_optimizers().defaults["lr"] == 0.25
    assert {key: extra[key] for key in plain} == plain
    assert OmegaConf.get_type(extra["config"]) is Settings
    assert (extra["head"].layer, extra["nested"].layers) == (net[2], (net[0],))
    assert net[2].weight is net[0].weight
    assert net[0].weight.requires_grad
    assert Data.load_from_checkpoint(path, weights_only=False).hparams.transform.p == 0.125

    stored_bytes = sum(file.stat().st_size for file in path.iterdir())
    assert stored_bytes < 3.5 * net[0].weight.nbytes  # the weight and its two moments
    assert_same(dict(ckptd.load(path)["state_dict"]), dict(model.state_dict()))


def test_a_lazy_module_may_be_a_hyperparameter(run):
    model = composed(first=nn.LazyLinear(256))
    path = fit(run, model, allow_pickle=True)
    assert same_weights(Composed.load_from_checkpoint(path, weights_only=False), model.state_dict())


def test_no_stand_in_is_used_for_a_hyperparameter_that_was_only_pickled(run):
    path, given = fit(run, composed(), allow_pickle=True), composed().hparams
    with pytest.raises(ckptd.UnsupportedError, match=r"back 'hyper_parameters/net'; .*=False"):
        Composed.load_from_checkpoint(path, optimizer=given.optimizer)
    assert Composed.load_from_checkpoint(path, **given).net is given.net
    fit(run, resumed := composed(), False, epochs=2, ckpt_path=path)
    assert resumed.global_step == 4


@either_way
@pytest.mark.parametrize("kind", KEPT)
def test_a_callback_gets_back_what_it_kept_or_nothing(run, allow_pickle, kind):
    saving, resumed = Keeping(kept := KEPT[kind]), Keeping()
    path = fit(run, Model(), allow_pickle, [saving])
    assert saving.state["kept"][0] is kept
    with pytest.raises(ckptd.UnsupportedError, match=r"'callbacks/Keeping/kept/0'; .*=False"):
        fit(run, Model(), False, [resumed], ckpt_path=path)
    assert Model.load_from_checkpoint(path).hparams.width == 8
    weights_only = None if allow_pickle else False
    fit(run, Model(), allow_pickle, [resumed], ckpt_path=path, weights_only=weights_only)
    assert type(resumed.state["kept"][0]) is type(kept)


@either_way
def test_safe_globals_are_trusted_as_for_a_stock_file(run, allow_pickle):
    (counter := Counter()).count = 5
    path, resumed = fit(run, Model(), allow_pickle, [Keeping(counter)]), Keeping()
    with torch.serialization.safe_globals([Counter]):
        fit(run, Model(), False, [resumed], ckpt_path=path)
    assert resumed.state["kept"][0].count == 5


def test_a_class_that_is_no_longer_registered_is_named(run, monkeypatch):
    with monkeypatch.context() as registered:
        registered.setitem(ckptd._state.registry.CLASSES, f"{__name__}.Mode", Mode)
        path = fit(run, Model(), False, [Keeping(Mode.FAST)])
    with pytest.raises(ckptd.UnsupportedError, match=r"callbacks/Keeping/kept/0.*register"):
        fit(run, Model(), False, [Keeping()], ckpt_path=path, weights_only=False)


def test_a_class_that_is_gone_is_named(run, monkeypatch):
    path = fit(run, Model(), True, [Keeping(Counter())])
    monkeypatch.delattr(sys.modules[__name__], "Counter")
    with pytest.raises(ckptd.UnsupportedError, match=r"callbacks/Keeping/kept/0.*Counter"):
        fit(run, Model(), True, [Keeping()], ckpt_path=path)


@either_way
def test_state_that_pickle_cannot_keep_is_refused_at_the_first_save(run, allow_pickle):
    with pytest.raises(ckptd.UnsavableError, match=r"callbacks/Keeping/kept/0.*leave it out"):
        fit(run, Model(), allow_pickle, [Keeping(lambda: 1)])
    assert ckptd.steps(run) == []


def test_fabric_gets_back_a_nested_module(run):
    fabric = lightning.Fabric(accelerator="cpu", plugins=[plugin := CheckpointIO(format="ckptd")])
    fabric.save(run / "state.ckpt", {"teachers": [teacher := nn.Linear(2, 2)]})
    fabric.load(run / "state.ckpt", state := {"teachers": None}, weights_only=False)
    plugin.teardown()
    assert same_weights(state["teachers"][0], teacher.state_dict())

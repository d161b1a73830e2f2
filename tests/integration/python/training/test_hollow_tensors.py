"""Tensors whose data is elsewhere, or nowhere: the real data is saved, or the call refuses."""

import enum

import pytest
import torch
from state_support import assert_refused, assert_same, is_accepted
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

import ckptd


class Opaque(torch.Tensor):
    """A wrapper with no storage of its own, as in libraries that quantize weights."""

    @staticmethod
    def __new__(cls, inner, scale):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=torch.float32)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __repr__(self):
        return f"{type(self).__name__}({self.inner}, {self.scale})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].inner, args[0].scale)
        if function is torch.ops.aten.copy_.default and isinstance(args[1], cls):
            args[0].inner.copy_(args[1].inner)
            args[0].scale.copy_(args[1].scale)
            return args[0]
        args, kwargs = tree_map_only(cls, lambda t: t.inner * t.scale, (args, kwargs or {}))
        return function(*args, **kwargs)


class Traceable(Opaque):
    def __tensor_flatten__(self):
        return ["inner", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, tensors, context, size, stride):
        return cls(tensors["inner"], tensors["scale"])


def wrap(kind, seed):
    return kind(torch.arange(6, dtype=torch.int8).view(2, 3) + seed, torch.tensor(0.5 + seed))


def jagged(seed, layout=torch.jagged):
    return torch.nested.nested_tensor([torch.ones(2) + seed, torch.ones(3) - seed], layout=layout)


# How to make one, and how to get at its real data.
WRAPPERS = {
    "opaque": (lambda seed: wrap(Opaque, seed), lambda t: [t.inner, t.scale]),
    "traceable": (lambda seed: wrap(Traceable, seed), lambda t: [t.inner, t.scale]),
    "jagged": (jagged, lambda t: t.unbind()),
    "nested": (lambda seed: jagged(seed, torch.strided), lambda t: t.unbind()),
    "masked": (
        lambda seed: torch.masked.masked_tensor(torch.ones(3) + seed, torch.arange(3) > seed),
        lambda t: [t.get_data(), t.get_mask()],
    ),
    "mkldnn": (lambda seed: (torch.ones(2, 2) + seed).to_mkldnn(), lambda t: t.to_dense()),
}


def holding(tensor):
    module = nn.Module()
    module.register_buffer("weight", tensor)
    return module


@pytest.mark.filterwarnings("ignore:The PyTorch API of")
@pytest.mark.parametrize("in_module", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_gives_back_its_inner_tensors_or_is_refused(ckpt, name, in_module):
    if name == "mkldnn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no MKL-DNN")
    make, real_data = WRAPPERS[name]
    hold = holding if in_module else lambda tensor: {"weight": tensor}
    if is_accepted(ckpt, {"model": hold(make(0))}, "model/weight"):
        live = hold(make(1))
        ckpt.restore({"model": live})
        restored = live.weight if in_module else live["weight"]
        assert type(restored) is type(make(0))
        assert_same(real_data(restored), real_data(make(0)))


@pytest.mark.parametrize("kind", [Opaque, Traceable])
def test_plain_values_are_not_silently_lost_in_a_live_wrapper(ckpt, kind):
    ckpt.save(1, {"model": holding(torch.full((2, 3), 9.25))})
    with pytest.raises(ckptd.Error, match="model/weight"):
        ckpt.restore({"model": holding(wrap(kind, 0))})


ZeroParamStatus = enum.Enum("ZeroParamStatus", ["AVAILABLE", "NOT_AVAILABLE", "INFLIGHT"])


def zero_3(gathered=False):
    """A layer with the marks that DeepSpeed leaves on a parameter when it partitions it."""
    layer = nn.Linear(4, 4, bias=False)
    weight = layer.weight
    weight.ds_id, weight.ds_shape, weight.ds_numel = 0, weight.shape, weight.numel()
    weight.ds_tensor = weight.detach().flatten()[:8].clone()
    weight.ds_status = ZeroParamStatus.AVAILABLE if gathered else ZeroParamStatus.NOT_AVAILABLE
    if not gathered:
        weight.data = torch.empty(0)
    return layer


def fake():
    with FakeTensorMode():
        return nn.Linear(4, 4, bias=False)


def freed():
    """As FSDP leaves a parameter between uses."""
    layer = nn.Linear(4, 4, bias=False)
    layer.weight.untyped_storage().resize_(0)
    return layer


HOLLOW = {
    "meta": lambda: nn.Linear(4, 4, bias=False, device="meta"),
    "zero-3": zero_3,
    "fake": fake,
    "freed": freed,
}
WAYS_TO_PASS = {
    "module": (lambda layer: nn.Sequential(layer), "model/0.weight"),
    "trainable": (lambda layer: ckptd.Trainable(nn.Sequential(layer)), "model/0.weight"),
    "parameters": (lambda layer: dict(layer.named_parameters()), "model/weight"),
}


@pytest.mark.parametrize("way", WAYS_TO_PASS)
@pytest.mark.parametrize("name", HOLLOW)
def test_a_parameter_without_data_is_refused_by_name(ckpt, run, name, way):
    hold, key_path = WAYS_TO_PASS[way]
    assert_refused(ckpt, run, {"model": hold(HOLLOW[name]())}, key_path)


@pytest.mark.parametrize("name", HOLLOW)
def test_restoring_into_a_parameter_without_data_is_an_error(ckpt, name):
    ckpt.save(1, {"model": nn.Linear(4, 4, bias=False)})
    with pytest.raises(ckptd.Error, match="model/weight"):
        ckpt.restore({"model": HOLLOW[name]()})


def test_a_gathered_zero_3_parameter_is_saved(ckpt, run):
    layer = zero_3(gathered=True)
    ckpt.save(1, {"model": layer}).wait()
    assert_same(ckptd.load(run)["model"], layer.state_dict())

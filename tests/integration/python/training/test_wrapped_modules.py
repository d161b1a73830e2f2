"""DDP, torch.compile and their like do not change what a checkpoint holds."""

import pytest
import torch
import torch.distributed as dist
from state_support import assert_same, round_trip, small_model, train
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import ckptd


@pytest.fixture(autouse=True, scope="module")
def process_group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def compiled(model):
    return torch.compile(model, backend="eager")


def each_child(wrap):
    def wrap_children(model):
        for name, child in list(model.named_children()):
            setattr(model, name, wrap(child))
        return model

    return wrap_children


WRAPPERS = {
    "plain": lambda model: model,
    "ddp": DistributedDataParallel,
    "data-parallel": nn.DataParallel,
    "compiled": compiled,
    "compiled-ddp": lambda model: compiled(DistributedDataParallel(model)),
    "ddp-compiled": lambda model: DistributedDataParallel(compiled(model)),
    "compiled-children": each_child(compiled),
    "recomputed-children": each_child(checkpoint_wrapper),
}


class Holder(nn.Module):
    """Its only child has the name that a wrapper would give it."""

    def __init__(self, name, child):
        super().__init__()
        self.add_module(name, child)


MODELS = {
    "ordinary": small_model,
    "child-called-module": lambda seed: Holder("module", Holder("module", small_model(seed))),
    "child-called-orig-mod": lambda seed: Holder("a", Holder("_orig_mod", small_model(seed))),
    "averaged": lambda seed: AveragedModel(small_model(seed)),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_and_plain_read_each_other(ckpt, run, wrapper, model):
    make, wrap = MODELS[model], WRAPPERS[wrapper]
    expected = make(0).state_dict()
    assert_same(round_trip(ckpt, run, {"model": wrap(make(0))})["model"], expected)
    plain = make(1)
    ckpt.restore({"model": plain})
    assert_same(plain.state_dict(), expected)

    ckpt.save(2, {"model": make(2)})
    wrapped = wrap(make(3))
    ckpt.restore({"model": wrapped})
    assert_same(list(wrapped.state_dict().values()), list(make(2).state_dict().values()))


@pytest.mark.parametrize("wrappers", [("plain", "ddp"), ("ddp", "compiled"), ("compiled", "plain")])
def test_training_continues_exactly_under_another_wrapper(ckpt, wrappers):
    def make_trainer(seed):
        model = WRAPPERS[wrappers[seed]](small_model(seed))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    first, second = make_trainer(0), make_trainer(1)
    train(first, 3)
    ckpt.save(3, first)
    ckpt.restore(second)
    for state in (first, second):
        train(state, 2)
    assert_same(*(list(state["model"].state_dict().values()) for state in (first, second)))


@pytest.mark.parametrize("name", ["module", "_orig_mod"])
def test_a_real_child_is_not_taken_for_a_wrapped_model(ckpt, name):
    ckpt.save(1, {"model": Holder(name, small_model(0))})
    ckpt.save(2, {"model": small_model(0)})
    with pytest.raises(ckptd.MismatchError):
        ckpt.restore({"model": small_model(1)}, step=1)
    with pytest.raises(ckptd.MismatchError):
        ckpt.restore({"model": Holder(name, small_model(1))}, step=2)


def test_saving_and_restoring_leave_the_wrappers_in_place(ckpt):
    model = DistributedDataParallel(each_child(compiled)(small_model(0)))
    before = list(model.named_modules()), list(model.state_dict())
    state = {"model": model}
    ckpt.save(1, state)
    ckpt.restore(state)
    assert state["model"] is model
    assert (list(model.named_modules()), list(model.state_dict())) == before

"""An optimizer's state goes to the right parameters, in their layout and in its own classes."""

import pytest
import torch
from state_support import assert_same, snapshot
from test_hollow_tensors import Traceable, wrap
from torch import nn

import ckptd


def make(seed, order, named=True, cls=torch.optim.Adam, wrapper=lambda model: model):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2))
    pairs = list(wrapper(model).named_parameters())
    groups = [{"params": [pairs[i] if named else pairs[i][1] for i in each]} for each in order]
    return {"optimizer": cls(groups), "model": model}


def step(state, count=2):
    def closure():
        state["optimizer"].zero_grad()
        (loss := state["model"](torch.arange(3.0)).sub(1).square().sum()).backward()
        return loss

    for _ in range(count):
        state["optimizer"].step(closure)
    return state


ORDER, SHUFFLED = [[0, 2, 4, 1], [3, 5]], [[2, 1, 0, 4], [5, 3]]


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("named", [True, False], ids=["named", "by the model's names"])
def test_parameters_in_another_order_get_their_own_moments(ckpt, named, has_stepped):
    ckpt.save(1, saved := step(make(0, ORDER, named)))
    live = step(make(1, SHUFFLED, named), int(has_stepped))
    for number in (2, 3):  # what is saved after that has the new order
        ckpt.restore(live)
        ckpt.save(number, live)
        live = make(number, SHUFFLED if number == 3 else ORDER, named)
    ckpt.restore(live)
    assert_same(step(live)["model"].state_dict(), step(saved)["model"].state_dict())


def test_a_state_dict_has_the_names_too_whatever_the_wrappers(ckpt):
    ckpt.save(1, snapshot(saved := step(make(0, ORDER, wrapper=nn.DataParallel))))
    ckpt.restore(live := make(1, SHUFFLED))
    assert_same(step(live)["model"].state_dict(), step(saved)["model"].state_dict())


@pytest.mark.parametrize(
    ("before", "after", "cls"),
    [
        (ORDER, [[0, 2, 4, 3], [1, 5]], torch.optim.Adam),
        ([range(6)], [[2, 1, 0, 3, 4, 5]], torch.optim.LBFGS),
    ],
    ids=["another group", "one state for all"],
)
def test_state_that_cannot_follow_its_parameter_is_refused(ckpt, before, after, cls):
    ckpt.save(1, step(make(0, before, cls=cls), 1))
    with pytest.raises(ckptd.MismatchError, match=r"'optimizer': '1\.\w+' was saved in another"):
        ckpt.restore(make(1, after, cls=cls))


@pytest.mark.parametrize("formats", [(0, 1), (1, 0)])
def test_fused_moments_follow_a_change_of_memory_format(ckpt, formats):
    def make(is_channels_last):
        model = nn.Conv2d(3, 4, 3)
        model.to(memory_format=torch.channels_last if is_channels_last else torch.contiguous_format)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}

    def update(state):
        for parameter in state["model"].parameters():
            parameter.grad = parameter.detach().sin()
        state["optimizer"].step()
        return state["model"].weight

    saved, live = map(make, formats)
    update(saved)
    ckpt.save(1, saved)
    ckpt.restore(live)
    torch.testing.assert_close(update(live), update(saved), rtol=0, atol=1e-7)


def test_a_row_major_moment_of_a_transposed_parameter_stays_row_major(ckpt):
    class Flat(torch.optim.SGD):
        pass

    saved, live = (Flat([torch.ones(3, 2).t()]) for _ in range(2))
    saved.state[saved.param_groups[0]["params"][0]]["total"] = torch.ones(2, 3)
    ckpt.save(1, saved)
    ckpt.restore(live)
    assert next(iter(live.state.values()))["total"].is_contiguous()


def with_subclass_state(seed):
    optimizer = torch.optim.SGD([weight := torch.ones(2, 3)])
    if seed is not None:
        optimizer.state[weight]["moment"] = wrap(Traceable, seed)
    return {"optimizer": optimizer}


def test_state_of_an_unknown_class_is_refused_at_the_first_save_until_it_is_trusted(ckpt, run):
    with pytest.raises(ckptd.UnsavableError, match=r"'optimizer/state/0/moment'.*ckptd\.register"):
        ckpt.save(1, with_subclass_state(1))
    with torch.serialization.safe_globals([Traceable]):
        ckpt.save(1, with_subclass_state(1))
        ckpt.restore(live := with_subclass_state(None))
        loaded = ckptd.load(run)["optimizer"]["state"][0]["moment"]
    for moment in (live["optimizer"].state_dict()["state"][0]["moment"], loaded):
        assert type(moment) is Traceable
        assert_same(moment.inner, wrap(Traceable, 1).inner)
    with pytest.raises(ckptd.MismatchError, match=r"'optimizer/state/0/moment'.*ckptd\.register"):
        ckpt.restore(live := with_subclass_state(None))
    assert not live["optimizer"].state
    with pytest.warns(ckptd.CheckpointWarning, match="could not rebuild"):
        ckpt.save(2, with_subclass_state(2)).wait()


def test_bitsandbytes_moments_stay_row_major_as_it_will_make_their_parameter(ckpt):
    import bitsandbytes

    def build(memory_format):
        model = torch.nn.Conv2d(4, 4, 3).to(memory_format=memory_format)
        return {"model": model, "optimizer": bitsandbytes.optim.AdamW8bit(model.parameters())}

    saved, live = build(torch.contiguous_format), build(torch.channels_last)
    saved["model"](torch.randn(1, 4, 5, 5)).sum().backward()
    saved["optimizer"].step()
    ckpt.save(1, saved)
    ckpt.restore(live)
    assert live["optimizer"].state[live["model"].weight]["state1"].is_contiguous()

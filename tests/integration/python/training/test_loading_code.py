"""An object's own loading code gets tensors of its own, and judges what fits."""

import copy

import numpy as np
import pytest
import torch
from python_support import Box
from state_support import assert_same, small_model, snapshot, train
from torch import nn

import ckptd


class Merging(Box):
    """It resets, and then merges what it is given."""

    def load_state_dict(self, state):
        self.state[...] = 0
        self.state += state


@pytest.mark.parametrize("library", [torch, np])
def test_an_object_may_clear_its_tensors_and_then_fill_them(ckpt, library):
    ckpt.save(1, [Merging(library.ones(5))])
    ckpt.restore([live := Merging(library.zeros(5))])
    assert_same(live.state, library.ones(5))


def test_also_one_that_shares_them_with_a_model(ckpt):
    def make(seed):
        model = small_model(seed)
        return {"model": model, "other": Merging(model[0].weight.detach())}

    ckpt.save(1, saved := make(0))
    ckpt.restore(live := make(1))
    assert_same(live["model"].state_dict(), saved["model"].state_dict())


def reset(module, *_):
    for parameter in module.parameters():
        parameter.detach().zero_()


class Resetting(nn.Sequential):
    def load_state_dict(self, state):
        reset(self)
        super().load_state_dict(state)


def with_hook(model):
    model[0].register_load_state_dict_pre_hook(reset)
    return model


@pytest.mark.parametrize("wrap", [lambda model: Resetting(*model), with_hook])
def test_a_module_may_clear_its_weights_and_then_load_them(ckpt, wrap):
    ckpt.save(1, saved := {"model": wrap(small_model(0))})
    ckpt.restore(live := {"model": wrap(small_model(1))})
    assert_same(snapshot(live), snapshot(saved))


def test_only_the_part_with_loading_code_of_its_own_takes_more_memory(ckpt):
    given = {}
    ckpt.save(1, with_hook(small_model(0)))
    live = with_hook(small_model(1))
    live[0].register_load_state_dict_pre_hook(lambda _, state, *rest: given.update(state))
    before = {key: tensor.data_ptr() for key, tensor in live.state_dict().items()}
    sizes, empty = [], torch.empty
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", lambda *a, **k: sizes.append(a[0]) or empty(*a, **k))
        ckpt.restore(live)
    assert sizes == [(8, 4), (8,)]
    assert all(tensor.data_ptr() != before[key] for key, tensor in given.items())


class Vocabulary(nn.Embedding):
    """It takes the saved size."""

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.weight.data = torch.empty_like(state[prefix + "weight"])
        super()._load_from_state_dict(state, prefix, *arguments)


def embedding_job(cls, rows):
    model = nn.Sequential(cls(rows, 2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.arange(rows)).square().sum().backward()
    optimizer.step()
    return {"optimizer": optimizer, "model": model}


def test_an_optimizer_follows_a_parameter_that_its_module_resizes(ckpt):
    ckpt.save(1, saved := embedding_job(Vocabulary, 5))
    ckpt.restore(live := embedding_job(Vocabulary, 3))
    assert_same(snapshot(live), snapshot(saved))


def test_what_the_loading_code_refuses_is_a_mismatch_that_names_it(ckpt):
    ckpt.save(1, saved := {"model": with_hook(small_model(0, width=5))})
    live = {"model": with_hook(nn.Sequential(nn.Linear(3, 5), *small_model(1, width=5)[1:]))}
    with pytest.raises(ckptd.MismatchError, match=r"(?s)'model'.*0\.weight.*partly overwritten"):
        ckpt.restore(live)
    with pytest.warns(ckptd.CheckpointWarning, match=r"0\.weight"):
        ckpt.restore(live, strict=False)
    assert_same(live["model"][2].state_dict(), saved["model"][2].state_dict())


def test_a_meta_weight_behind_loading_code_is_not_left_empty_in_silence(ckpt):
    ckpt.save(1, with_hook(small_model(0)))
    live = with_hook(small_model(1))
    live[0].to("meta")
    with pytest.warns(UserWarning, match="meta"), pytest.raises(ckptd.MismatchError, match="meta"):
        ckpt.restore(live)


class Versioned(nn.Linear):
    """It saves a key that it never loads."""

    release = 1

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "release"] = torch.tensor(self.release)


def test_a_key_that_a_module_saves_but_does_not_load_must_agree(ckpt):
    ckpt.save(1, saved := Versioned(2, 2))
    ckpt.restore(live := Versioned(2, 2))
    assert_same(live.state_dict(), saved.state_dict())
    live.release = 2
    with pytest.raises(ckptd.MismatchError, match="'release': the module saves it but"):
        ckpt.restore(live)


def test_a_lazy_layer_that_has_not_run_stays_lazy(ckpt, run):
    def make():
        model = nn.ModuleList([nn.LazyLinear(2), nn.LazyBatchNorm1d(), nn.LazyLinear(3)])
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    ckpt.prepare(saved := make())
    saved["model"][0](torch.ones(1, 4))
    ckpt.save(1, saved)
    ckpt.restore(live := make())
    (by_hand := make()["model"]).load_state_dict(ckptd.load(run)["model"])
    for model in (live["model"], by_hand):
        assert_same(model[0].state_dict(), saved["model"][0].state_dict())
        assert model[2](torch.ones(1, 7)).shape == (1, 3)


class Compressing(torch.optim.Adam):
    """Its state dict has another dtype than its state."""

    def state_dict(self):
        state = copy.deepcopy(super().state_dict())
        for moments in state["state"].values():
            moments["exp_avg"] = moments["exp_avg"].double()
        return state

    def load_state_dict(self, state):
        super().load_state_dict(state)
        for moments in self.state.values():
            moments["exp_avg"] = moments["exp_avg"].float()


def test_what_an_optimizers_own_code_makes_of_its_state_stands(ckpt):
    saved, live = (
        {"model": (m := small_model(s)), "optimizer": Compressing(m.parameters())} for s in (0, 1)
    )
    train(saved, 2)
    ckpt.save(1, saved)
    ckpt.restore(live)
    assert_same(*(list(each["optimizer"].state.values()) for each in (live, saved)))


class Holder(nn.Module):
    """It has a real child called `module`, beside one of the same name as that child's own."""

    def __init__(self, seed, compile_part=lambda part: part):
        super().__init__()
        self.module = nn.ModuleDict({"head": small_model(seed)})
        self.head = compile_part(small_model(seed + 10))


def compiled(module):
    return torch.compile(module, backend="eager")


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda: nn.DataParallel(Holder(0)),
        lambda: compiled(Holder(0)),
        lambda: compiled(nn.DataParallel(Holder(0))),
        lambda: nn.DataParallel(Holder(0, compiled)),
    ],
)
def test_a_state_dict_with_its_wrappers_prefixes_restores_into_any_wrapping(ckpt, wrapped):
    ckpt.save(1, {"model": wrapped().state_dict()})
    expected = Holder(0).state_dict()
    for wrap in (lambda model: model, compiled, nn.DataParallel):
        ckpt.restore({"model": wrap(live := Holder(1))})
        assert_same(live.state_dict(), expected)


@pytest.mark.parametrize("shared", [False, True])
def test_a_list_is_shared_again_only_if_it_was(ckpt, run, shared):
    first, live = [1, torch.ones(2)], []
    ckpt.save(1, [Box({"a": first, "b": first if shared else list(first)})]).wait()
    ckpt.restore([box := Box({"a": live, "b": [] if shared else live})])
    for state in (box.state, ckptd.load(run)[0]):
        assert_same(state, {"a": first, "b": first})
        assert (state["a"] is state["b"]) == shared


def test_a_tensor_keeps_its_python_attributes(ckpt, run):
    counted = torch.ones(2)
    counted.count, counted.rate = 3, 0.5
    ckpt.save(1, [counted, Box(counted)]).wait()
    ckpt.restore([live := torch.zeros(2), box := Box()])
    for tensor in (live, box.state, ckptd.load(run)[0]):
        assert vars(tensor) == {"count": 3, "rate": 0.5}

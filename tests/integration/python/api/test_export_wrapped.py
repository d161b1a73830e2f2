"""torch.save files of compiled and data-parallel models, through from_torch and out again."""

import pytest
import torch
from export_support import exported, logits, tiny
from python_support import assert_same

import ckptd


def with_compiled_blocks(model):
    model.transformer.h[0] = torch.compile(model.transformer.h[0])
    return model


WRAPPERS = {
    "compiled": torch.compile,
    "parallel": torch.nn.DataParallel,
    "both": lambda model: torch.compile(torch.nn.DataParallel(model)),
    "blocks": lambda model: torch.nn.DataParallel(torch.compile(with_compiled_blocks(model))),
}


def convert(state, run, key=None):
    torch.save(state, run.with_name("old.pt"))
    ckptd.from_torch(run.with_name("old.pt"), run, 7, key)


@pytest.mark.parametrize("place", ["bare", "under a key", "nested"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.slow
def test_the_export_of_a_wrapped_models_file_loads(run, wrapper, place):
    model, out = tiny("gpt2"), run.with_name("out")
    weights = WRAPPERS[wrapper](tiny("gpt2")).state_dict()
    nested = {"epoch": 3, "run": {"state_dict": weights}}
    convert(nested if place == "nested" else weights, run, "net" if "key" in place else None)
    ckptd.export(run, out)
    model.config.save_pretrained(out)
    loaded, info = type(model).from_pretrained(out, output_loading_info=True)
    assert not any(info.values()), info
    assert torch.equal(logits(loaded), logits(model))


def test_a_child_that_is_called_module_keeps_its_name(run):
    net = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2), "head": torch.nn.Linear(2, 2)})
    convert(torch.nn.DataParallel(net).state_dict(), run)
    ckptd.export(run, run.with_name("out"))
    assert exported(run.with_name("out")).keys() == net.state_dict().keys()


def test_a_sole_inner_module_is_a_wrapper_only_in_a_bare_state_dict(ckpt, run):
    def holder():
        inner = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2, bias=False)})
        return torch.nn.ModuleDict({"body": inner})

    ckpt.save(1, {"object": holder(), "dict": holder().state_dict()}).wait()
    ckptd.export(run, run.with_name("a"), key="object")
    with pytest.warns(ckptd.CheckpointWarning, match="is exported as 'body.weight'"):
        ckptd.export(run, run.with_name("b"), key="dict")
    assert list(exported(run.with_name("a"))) == ["body.module.weight"]
    assert list(exported(run.with_name("b"))) == ["body.weight"]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_models_file_restores_and_converts_back(run, wrapper):
    weights = WRAPPERS[wrapper](tiny("gpt2")).state_dict()
    convert({"epoch": 3, "run": {"model": weights}}, run)
    ckptd.to_torch(run, run.with_name("new.pt"), key="run/model")
    assert_same(torch.load(run.with_name("new.pt")), weights)
    for wrap in (WRAPPERS[wrapper], lambda model: model):
        live = tiny("gpt2", seed=1)
        with ckptd.Checkpointer(run) as ckpt:
            assert ckpt.restore({"epoch": 0, "run": {"model": wrap(live)}}) == 7
        assert_same(list(live.state_dict().values()), list(weights.values()))


def test_strides_and_ties_survive_both_conversions(run):
    kernel = torch.randn(4, 3, 2, 5).contiguous(memory_format=torch.channels_last)
    weights = {"module.a.weight": kernel, "module.b.weight": kernel.detach()}
    weights["module.c.weight"] = torch.randn(3, 5).t()
    convert(weights, run, "model")
    ckptd.to_torch(run, run.with_name("new.pt"), key="model")
    back = torch.load(run.with_name("new.pt"))
    assert_same(back, weights)
    assert [each.stride() for each in back.values()] == [each.stride() for each in weights.values()]
    assert back["module.a.weight"].data_ptr() == back["module.b.weight"].data_ptr()
    ckptd.export(run, run.with_name("out"))
    for name, tensor in exported(run.with_name("out")).items():
        assert torch.equal(tensor, weights[f"module.{name}"])

"""A checkpoint that does not fit is found out before anything is changed."""

import numpy as np
import pytest
import torch
from state_support import assert_same, checkpoint_warnings, small_model, snapshot, train
from torch import nn

import ckptd


def make_trainer(seed, width=8):
    model = small_model(seed, width)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state = {"epoch": seed, "rng": ckptd.RngState(), "scheduler": scheduler}
    state |= {"optimizer": optimizer, "model": model}
    state |= {"ema": {"mean": torch.randn(3), "counts": np.full(3, seed), "decay": 0.9}}
    train(state, 1 + seed)
    return state


# Each changes a live trainer, under the key path that the error must name.
CHANGES = {
    "model/2.bias": lambda state: setattr(state["model"][2], "bias", None),
    "model/extra": lambda state: state["model"].register_buffer("extra", torch.ones(1)),
    "model/1.running_var": lambda state: setattr(
        state["model"][1], "running_var", torch.ones(1, 8)
    ),
    "ema/mean": lambda state: state["ema"].update(mean=torch.zeros(3, dtype=torch.int32)),
    "ema/counts": lambda state: state["ema"].update(counts=np.zeros(4, int)),
    "ema/decay": lambda state: state["ema"].pop("decay"),
    "scaler": lambda state: state.update(scaler=torch.amp.GradScaler("cpu")),
}


def changed(names):
    state = make_trainer(1)
    for key_path in names:
        CHANGES[key_path](state)
    return state


def refusal(ckpt, live, **options):
    """The error's text, once it is known that nothing has changed."""
    before = snapshot(live)
    with pytest.raises(ckptd.MismatchError) as raised:
        ckpt.restore(live, **options)
    assert_same(snapshot(live), before)
    return str(raised.value)


@pytest.mark.parametrize("names", [*([path] for path in CHANGES), list(CHANGES)], ids="+".join)
def test_the_error_lists_every_mismatch_and_nothing_is_changed(ckpt, names):
    ckpt.save(1, make_trainer(0))
    text = refusal(ckpt, changed(names))
    assert [path for path in CHANGES if f"'{path}'" in text] == names
    assert ckpt.restore(make_trainer(1)) == 1


def test_top_level_keys_may_be_left_out_of_the_live_state(ckpt):
    saved, live = make_trainer(0), {"model": small_model(1)}
    ckpt.save(1, saved)
    with pytest.warns(ckptd.CheckpointWarning, match="also holds .*'optimizer'.* not restored"):
        assert ckpt.restore(live) == 1
    assert_same(snapshot(live), snapshot({"model": saved["model"]}))


def test_it_gives_both_shapes(ckpt):
    ckpt.save(1, make_trainer(0, width=13))
    text = refusal(ckpt, make_trainer(1, width=17))
    assert all(phrase in text for phrase in ("13, 4", "17, 4", "optimizer"))


def test_hundreds_of_mismatches_are_all_listed(ckpt):
    ckpt.save(1, {f"layer-{i}": torch.ones(2, 3) for i in range(300)})
    text = refusal(ckpt, {f"layer-{i}": torch.zeros(3, 2) for i in range(300)})
    assert all(f"'layer-{i}'" in text for i in range(300))


def test_a_mismatch_does_not_fall_back_to_an_older_checkpoint_that_fits(ckpt):
    ckpt.save(1, make_trainer(0))
    ckpt.save(2, make_trainer(0, width=9))
    refusal(ckpt, make_trainer(1))


def test_without_strict_they_are_reported_and_the_rest_is_restored(ckpt):
    saved = make_trainer(0)
    ckpt.save(1, saved)
    live = changed(CHANGES)
    expected = snapshot(live)
    with checkpoint_warnings() as texts:
        assert ckpt.restore(live, strict=False) == 1
    assert all(f"'{path}'" in "".join(texts) for path in CHANGES)

    for key, tensor in saved["model"].state_dict().items():
        if f"model/{key}" not in CHANGES:
            expected["model"][key] = tensor
    expected |= snapshot({key: saved[key] for key in ("epoch", "optimizer", "scheduler")})
    actual = snapshot(live)
    del actual["rng"], expected["rng"]
    assert_same(actual, expected)


def test_without_strict_a_new_head_trains_on_the_restored_body(ckpt):
    saved, live = make_trainer(0), make_trainer(1)
    live["model"][2] = nn.Linear(8, 5)
    live["optimizer"] = torch.optim.AdamW(live["model"].parameters())
    live["scheduler"] = torch.optim.lr_scheduler.StepLR(live["optimizer"], 1)
    ckpt.save(1, saved)
    with pytest.warns(ckptd.CheckpointWarning, match=r"model/2\.weight"):
        ckpt.restore(live, strict=False)
    assert_same(live["model"][:2].state_dict(), saved["model"][:2].state_dict())
    train(live, 1)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: {"network": small_model(1)}, id="other-key"),
        pytest.param(lambda: {"model": nn.Sequential(small_model(1))}, id="other-prefix"),
        pytest.param(lambda: {"model": nn.Sequential(nn.Linear(3, 3))}, id="other-shapes"),
        pytest.param(lambda: {"model": torch.ones(3)}, id="other-kind"),
    ],
)
def test_without_strict_it_is_still_an_error_if_nothing_matches(ckpt, make):
    ckpt.save(1, {"model": small_model(0)})
    refusal(ckpt, make(), strict=False)

"""What a Trainable leaves out is proven unchanged, and checked at the resume."""

import io

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from state_support import assert_same
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GPT2Config

import ckptd


def make_model(seed):
    """Its first layer is the same for every seed, and frozen."""
    torch.manual_seed(0)
    base = nn.Linear(40, 300).requires_grad_(False)
    torch.manual_seed(seed)
    return nn.Sequential(base, nn.Linear(300, 4), nn.Linear(4, 1))


def train(model, optimizer):
    model(torch.ones(40)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def saved_keys(run):
    return sorted({key.split(".")[0] for key in ckptd.load(run)["model"]})


@pytest.mark.parametrize("seen", ["when it was made", "by an earlier save", "by the optimizer"])
def test_a_layer_that_was_trained_and_then_frozen_stays_in_the_lineage(ckpt, run, seen):
    model = make_model(1)
    optimizer = torch.optim.SGD(
        model.parameters(), 1e-3, momentum=0.9 * (seen == "by the optimizer")
    )
    if seen == "when it was made":
        ckptd.Trainable(model)
    train(model, optimizer)
    if seen == "by an earlier save":
        ckpt.save(1, {"model": ckptd.Trainable(model)})
    model[1].requires_grad_(False)
    ckpt.save(2, {"model": ckptd.Trainable(model), "optimizer": optimizer})
    for seed in (3, 4):
        live = make_model(seed)
        live[1].requires_grad_(seed == 4)
        state = {"model": ckptd.Trainable(live), "optimizer": torch.optim.SGD(live.parameters())}
        ckpt.restore(state)
        ckpt.save(seed, state).wait()
        assert_same(live.state_dict(), model.state_dict())
        assert saved_keys(run) == ["1", "2"]


def test_a_frozen_weight_that_is_changed_unseen_is_saved_from_then_on(ckpt, run):
    state = {"model": ckptd.Trainable(model := make_model(1))}
    ckpt.save(1, state).wait()
    assert saved_keys(run) == ["1", "2"]
    model[0].weight.data[217, 13] += 1e-3  # as merging an adapter does
    ckpt.save(2, state)
    ckpt.restore({"model": ckptd.Trainable(live := make_model(2))})
    assert_same(live.state_dict(), model.state_dict())
    assert "0.bias" not in ckptd.load(run)["model"]


def test_a_cast_before_the_first_save_is_no_change(ckpt, run):
    state = {"model": ckptd.Trainable(model := make_model(1))}
    model.bfloat16()
    ckpt.save(1, state).wait()
    assert saved_keys(run) == ["1", "2"]
    with pytest.raises(ckptd.MismatchError, match=r"'model/0\.weight': it was frozen as bfloat16"):
        ckpt.restore({"model": ckptd.Trainable(make_model(1))})


def test_its_own_state_dict_carries_the_fingerprints_through_torch_save():
    torch.save(ckptd.Trainable(model := make_model(1)).state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    ckptd.Trainable(live := make_model(2)).load_state_dict(state)
    assert_same(live.state_dict(), model.state_dict())
    live[0].bias.data[0] += 1
    with pytest.raises(ckptd.MismatchError, match=r"'0\.bias': it was frozen"):
        ckptd.Trainable(live).load_state_dict(state)


@pytest.fixture
def base(tmp_path):
    config = GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2, tie_word_embeddings=False)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def resized(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(34, mean_resizing=False)
    return model


@pytest.mark.parametrize(
    ("load", "options", "also_saved"),
    [
        (AutoModelForCausalLM.from_pretrained, {}, set()),
        (resized, {}, {"wte", "lm_head"}),
        (AutoModelForSequenceClassification.from_pretrained, {}, {"score"}),
        (
            AutoModelForCausalLM.from_pretrained,
            {"init_lora_weights": "pissa_niter_1"},
            {"base_layer"},
        ),
    ],
    ids=["plain", "added tokens", "new head", "pissa"],
)
def test_what_the_base_model_would_not_give_is_saved(ckpt, run, base, load, options, also_saved):
    def make(seed):
        torch.manual_seed(seed)
        config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **options)
        return get_peft_model(load(base), config)

    ckpt.save(1, {"model": ckptd.Trainable(saved := make(0))})
    ckpt.restore({"model": ckptd.Trainable(live := make(1))})
    assert_same(live.state_dict(), saved.state_dict())
    assert {key.split(".")[-2] for key in ckptd.load(run)["model"]} == {"default", *also_saved}


def test_an_export_has_the_added_tokens(ckpt, run, base):
    model = get_peft_model(resized(base), LoraConfig(fan_in_fan_out=True)).eval()
    ckpt.save(1, {"model": ckptd.Trainable(model)}).wait()
    ckptd.export(run, run.parent / "out")
    loaded, tokens = PeftModel.from_pretrained(resized(base), run.parent / "out"), torch.arange(34)
    assert_same(loaded(tokens[None]).logits, model(tokens[None]).logits)

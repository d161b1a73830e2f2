"""T5 has one embedding under four names."""

import pytest
import safetensors.torch
import torch
from state_support import assert_same, assert_stock_call_fails, round_trip, stored_bytes
from transformers import T5Config, T5ForConditionalGeneration

import ckptd

NAMES = (
    "shared.weight",
    "encoder.embed_tokens.weight",
    "decoder.embed_tokens.weight",
    "lm_head.weight",
)


def make_t5(seed):
    torch.manual_seed(seed)
    config = T5Config(vocab_size=16384, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    model = T5ForConditionalGeneration(config).eval()
    assert count_embeddings(model.state_dict()) == 1
    return model


def count_embeddings(weights):
    return len({weights[name].data_ptr() for name in NAMES})


def logits(model):
    tokens = torch.tensor([[1, 2, 3]])
    return model(input_ids=tokens, decoder_input_ids=tokens).logits


def test_safetensors_refuses_it(tmp_path):
    weights = make_t5(0).state_dict()
    assert_stock_call_fails(
        lambda: safetensors.torch.save_file(weights, tmp_path / "t5"), RuntimeError, "share memory"
    )


@pytest.mark.parametrize("as_state_dict", [False, True])
def test_it_is_stored_once_and_every_name_returns_tied(run, as_state_dict):
    model = make_t5(0)
    with ckptd.Checkpointer(run, codec="none") as ckpt:
        state = {"model": model.state_dict() if as_state_dict else model}
        assert ckpt.prepare(state).state_bytes < 1.2 * model.shared.weight.nbytes
        loaded = round_trip(ckpt, run, state)["model"]
    assert 1 < stored_bytes(run) / model.shared.weight.nbytes < 1.2
    assert_same(loaded, model.state_dict())
    assert count_embeddings(loaded) == 1


def test_a_restored_model_is_still_tied(ckpt):
    saved, live = make_t5(0), make_t5(1)
    embedding = live.shared.weight
    ckpt.save(1, {"model": saved})
    ckpt.restore({"model": live})
    assert all(live.get_parameter(name) is embedding for name in NAMES)
    assert_same(logits(live), logits(saved))


def test_a_part_without_the_first_name_still_has_the_values(ckpt, run):
    model = make_t5(0)
    ckpt.save(1, {"model": model, "again": model.lm_head}).wait()
    assert_same(ckptd.load(run, keys=["again"]), {"again": model.lm_head.state_dict()})


def test_a_model_whose_head_was_untied_gets_the_values_and_stays_untied(ckpt):
    saved, live = make_t5(0), make_t5(1)
    live.lm_head.weight = torch.nn.Parameter(live.lm_head.weight.detach().clone())
    ckpt.save(1, {"model": saved})
    ckpt.restore({"model": live})
    assert_same(live.state_dict(), saved.state_dict())
    assert count_embeddings(live.state_dict()) == 2


def test_two_different_tensors_are_never_restored_into_one(ckpt):
    saved, live = make_t5(0), make_t5(1)
    saved.lm_head.weight = torch.nn.Parameter(torch.randn_like(saved.lm_head.weight))
    ckpt.save(1, {"model": saved})
    with pytest.raises(ckptd.MismatchError, match=r"lm_head\.weight"):
        ckpt.restore({"model": live})
    assert_same(live.state_dict(), make_t5(1).state_dict())


def test_a_placeholder_that_is_the_models_own_memory_gets_tensors_of_its_own(ckpt):
    saved, best, live = (torch.nn.Linear(3, 2) for _ in range(3))
    ckpt.save(1, {"best": best.state_dict(), "model": saved, "latest": saved.state_dict()})
    weight = live.weight
    ckpt.restore(state := {"best": live.state_dict(), "model": live, "latest": live.state_dict()})
    assert live.weight is weight
    assert_same([live.state_dict(), state["best"]], [saved.state_dict(), best.state_dict()])
    assert state["latest"]["weight"].data_ptr() == weight.data_ptr()

"""With `ckptd.Trainable`, a checkpoint follows the adapter and not the frozen base."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from state_support import assert_same, round_trip, snapshot, stored_bytes
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import ckptd


class Base(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 64)
        self.query, self.value, self.head = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 2)
        self.norm = nn.BatchNorm1d(64)

    def forward(self, tokens):
        return self.head(self.norm(self.value(self.query(self.embedding(tokens)).tanh())))


def make_model(seed, vocabulary=100, base_seed=0, **options):
    torch.manual_seed(base_seed)
    base = Base(vocabulary)
    torch.manual_seed(seed)
    defaults = {"r": 4, "target_modules": ["query", "value"], "modules_to_save": ["head"]}
    return get_peft_model(base, LoraConfig(**defaults | options))


def make_state(model):
    """The optimizer is given the frozen parameters too, as many scripts do."""
    return {"model": ckptd.Trainable(model), "optimizer": torch.optim.AdamW(model.parameters())}


def train(model, state, steps):
    for _ in range(steps):
        model(torch.arange(8)).sub(1).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def trainable_and_buffers(model):
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return {name: t.detach() for name, t in (trainable | dict(model.named_buffers())).items()}


def test_a_whole_model_writes_its_base_twice_and_then_links_it(run):
    model = make_model(0, 25_000)
    state = make_state(model) | {"model": model, "rng": ckptd.RngState(), "step": 0}
    base_bytes = sum(p.nbytes for p in model.parameters() if not p.requires_grad)
    for steps in ((1, 2, 3), (4,)):
        with ckptd.Checkpointer(run, keep_last=1) as ckpt:
            ckpt.restore(state)
            for step in steps:
                train(model, state, 1)
                ckpt.save(step, state | {"step": step}).wait()
        (manifest,) = run.glob("*-step-*/manifest.json")
        totals = json.loads(manifest.read_text())["totals"]
        trained_bytes = totals["raw_bytes"] - base_bytes
        assert totals["stored_bytes"] - totals["linked_bytes"] <= trained_bytes + base_bytes / 50
    assert_same(dict(ckptd.load(run)["model"]), dict(model.state_dict()))


def test_the_copy_the_slot_and_the_files_do_not_grow_with_the_base(run):
    costs = []
    for vocabulary in (100, 250_000):
        model = make_model(0, vocabulary)
        state = make_state(model)
        with ckptd.Checkpointer(run / str(vocabulary), codec="none") as ckpt:
            plan = ckpt.prepare(state)
            train(model, state, 1)
            ckpt.save(1, state).wait()
            copied_bytes, slot_bytes = ckpt.stats.last_raw_bytes, ckpt.stats.slot_bytes
        files_bytes = stored_bytes(run / str(vocabulary))
        costs.append([plan.future_bytes, plan.slot_bytes, slot_bytes, copied_bytes, files_bytes])
    assert costs[1] == pytest.approx(costs[0], rel=0.01)
    assert max(costs[1]) < model.embedding.weight.nbytes / 8


def test_it_holds_the_adapter_the_head_and_the_buffers(ckpt, run):
    model = make_model(0)
    loaded = round_trip(ckpt, run, {"model": ckptd.Trainable(model)})["model"]
    assert_same(sorted(loaded.items()), sorted(trainable_and_buffers(model).items()))
    assert model.load_state_dict(loaded, strict=False).unexpected_keys == []


def test_a_fresh_adapter_continues_exactly(ckpt):
    first, second = make_model(0), make_model(1)
    saved, live = make_state(first), make_state(second)
    train(first, saved, 3)
    ckpt.save(3, saved)
    assert ckpt.restore(live) == 3
    train(first, saved, 2)
    train(second, live, 2)
    assert_same(second.state_dict(), first.state_dict())


def test_another_base_is_refused_by_name_and_without_strict_left_alone(ckpt):
    saved, live = make_model(0), make_model(1, base_seed=1)
    before = snapshot({"model": live})["model"]
    ckpt.save(1, {"model": ckptd.Trainable(saved)})
    with pytest.raises(ckptd.MismatchError, match=r"embedding\.weight': it was frozen"):
        ckpt.restore({"model": ckptd.Trainable(live)})
    assert_same(live.state_dict(), before)
    with pytest.warns(ckptd.CheckpointWarning, match="it was frozen"):
        ckpt.restore({"model": ckptd.Trainable(live)}, strict=False)
    before.update(trainable_and_buffers(saved))
    assert_same(live.state_dict(), before)


def with_another_buffer():
    model = make_model(1)
    model.norm.register_buffer("temperature", torch.ones(1))
    return model


def with_the_embedding_unfrozen():
    model = make_model(1)
    model.embedding.requires_grad_(True)
    return model


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: make_model(1, r=8), "query.lora_A"),
        (lambda: make_model(1, target_modules=["query"]), "value.lora_B"),
        (lambda: make_model(1, use_dora=True), "lora_magnitude_vector"),
        (lambda: make_model(1, modules_to_save=None), "head"),
        (with_another_buffer, "norm.temperature"),
        (with_the_embedding_unfrozen, "embedding.weight"),
    ],
)
def test_the_restore_is_strict_on_what_trains_and_on_buffers(ckpt, make, named):
    ckpt.save(1, {"model": ckptd.Trainable(make_model(0))})
    live = make()
    before = snapshot({"model": live})
    with pytest.raises(ckptd.MismatchError, match=named):
        ckpt.restore({"model": ckptd.Trainable(live)})
    assert_same(snapshot({"model": live}), before)


def test_an_adapter_is_not_taken_for_a_whole_model(ckpt):
    ckpt.save(1, {"model": ckptd.Trainable(make_model(0))})
    with pytest.raises(ckptd.MismatchError, match=r"embedding\.weight"):
        ckpt.restore({"model": make_model(1)})


def test_a_compiled_model_reads_a_plain_ones_adapter(ckpt):
    saved, live = make_model(0), make_model(1)
    ckpt.save(1, {"model": ckptd.Trainable(saved)})
    ckpt.restore({"model": ckptd.Trainable(torch.compile(live, backend="eager"))})
    assert_same(live.state_dict(), saved.state_dict())


def test_a_transformer_with_tied_frozen_embeddings(ckpt, run):
    def make(seed):
        torch.manual_seed(0)
        base = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=2, n_head=2))
        torch.manual_seed(seed)
        config = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
        return get_peft_model(base, config).eval()

    saved, live = make(0), make(1)
    ckpt.save(1, {"model": ckptd.Trainable(saved)})
    ckpt.restore({"model": ckptd.Trainable(live)})
    assert stored_bytes(run) < saved.lm_head.weight.nbytes / 100
    tokens = torch.arange(5)[None]
    assert_same(live(tokens).logits, saved(tokens).logits)

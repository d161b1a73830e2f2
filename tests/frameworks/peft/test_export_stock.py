"""Exports of what save_pretrained and the stock Trainer wrote into a capture."""

import json

import peft
import pytest
import tokenizers
import torch
import transformers
from export_support import TOKENS, exported, listing, logits, pretrained, tiny

import ckptd
from ckptd._api.files import FileWriter
from ckptd._backends.torch.modules import hf_models
from ckptd._state import model_info


@pytest.fixture
def out(run):
    return run.parent / "out"


@pytest.fixture
def tokenizer():
    words = tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="?")
    made.chat_template = {"default": "{{ messages }}", "short": "hi"}
    return made


def assert_has_tokenizer(folder, tokenizer):
    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert loaded("b a c").input_ids == [2, 1, 0]
    assert loaded.chat_template == tokenizer.chat_template


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_captured_shards_are_merged(ckpt, run, out, tokenizer, family):
    model = tiny(family)
    with ckpt.capture(1, name="saved") as folder:
        model.save_pretrained(folder, max_shard_size=4000)
        tokenizer.save_pretrained(folder)
    ckptd.export(run, out, dtype="bfloat16")
    assert len(list(run.glob("saved/*.safetensors"))) > 2
    assert [name for name in listing(out) if name.startswith("model")] == ["model.safetensors"]
    assert_has_tokenizer(out, tokenizer)
    assert torch.equal(logits(pretrained(out).bfloat16()), logits(model.bfloat16()))


@pytest.mark.usefixtures("fresh_accelerate")
def test_a_trainers_folder_exports_as_save_model_writes_it(ckpt, run, out, tokenizer):
    model = tiny("gpt2")
    with ckpt.capture(1) as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=1, save_steps=1, use_cpu=True, report_to="none"
        )
        data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
        collate = transformers.default_data_collator
        trainer = transformers.Trainer(model, arguments, collate, data, processing_class=tokenizer)
        trainer.train()
    ckptd.export(run, out / "export")
    trainer.save_model(str(out / "stock"))
    assert {*listing(out / "export"), "training_args.bin"} == {*listing(out / "stock")}
    assert_has_tokenizer(out / "export", tokenizer)
    assert torch.equal(logits(pretrained(out / "export")), logits(model))


@pytest.mark.parametrize("key", [None, "model"])
def test_a_captured_adapter(ckpt, run, out, tokenizer, key):
    config = peft.LoraConfig(target_modules=["q", "v"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("t5"), config)
    model.add_adapter("other", config)
    with ckpt.capture(1) as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        torch.save({"state": {0: {"exp_avg": torch.ones(2)}}}, f"{folder}/optimizer.pt")
    ckptd.export(run, out, key=key)
    assert {"model.safetensors", "optimizer.pt"}.isdisjoint(listing(out))
    assert exported(out).keys() == peft.get_peft_model_state_dict(model).keys()
    assert_has_tokenizer(out, tokenizer)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny("t5"), out)), logits(model))
    assert exported(out / "other").keys() == exported(out).keys()


def test_a_lone_file_exports_the_configs_among_its_members(run, out):
    model = tiny("gpt2")
    module = torch.nn.ModuleDict({"lm": model, "head": torch.nn.Linear(2, 2)})
    state = {"state_dict": module.state_dict(), "global_step": 1}
    found = hf_models.describe(module, "state_dict", with_frozen=True)
    configs = {name.decode(): text for name, text in model_info.with_configs((), found)[0]}
    run.mkdir()
    writer = FileWriter(str(run))
    writer.torch_save(state, run / "last.ckpt", side_files=configs)
    writer.close()
    assert torch.load(run / "last.ckpt", mmap=True)["global_step"] == 1
    assert ckptd.load(run / "last.ckpt")["global_step"] == 1
    ckptd.export(run / "last.ckpt", out, key="state_dict/lm", dtype="float64")
    assert listing(out) == ["config.json", "generation_config.json", "model.safetensors"]
    assert json.loads((out / "config.json").read_text())["dtype"] == "float64"
    assert torch.equal(logits(pretrained(out).float()), logits(model))

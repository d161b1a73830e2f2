"""Exports that Transformers and PEFT load."""

import copy
import json
import subprocess
from pathlib import Path

import peft
import pytest
import torch
from export_support import exported, listing, logits, pretrained, tiny

import ckptd


@pytest.fixture
def out(run):
    return run.parent / "out"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("gpt2", {"tie_word_embeddings": False}),
        ("t5", {}),
        # save_pretrained would split the experts of the first, and rename the head of the second.
        ("mixtral", {"num_key_value_heads": 2, "num_local_experts": 2}),
        ("gpt_neox", {}),
    ],
)
def test_from_pretrained_gives_equal_logits(ckpt, run, out, family, options):
    model = tiny(family, **options)
    optimizer = torch.optim.AdamW(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    model.generation_config.max_new_tokens = 7
    ckpt.save(1, {"net": model, "optimizer": optimizer, "rng": ckptd.RngState()})
    ckptd.export(run, out)
    assert listing(out) == ["config.json", "generation_config.json", "model.safetensors"]
    assert exported(out).keys() == dict(model.named_parameters()).keys()
    loaded = pretrained(out)
    assert torch.equal(logits(loaded), logits(model))
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert loaded.generation_config.max_new_tokens == 7


def test_a_split_export_in_another_dtype_loads_as_that_dtype(ckpt, run, out):
    model = tiny("t5")
    ckpt.save(1, model)
    ckptd.export(run, out, dtype=torch.bfloat16, max_shard_bytes=4000)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {file.name for file in out.glob("*.safetensors")}
    assert len(set(index["weight_map"].values())) > 2
    assert index["metadata"]["total_size"] == 2 * model.num_parameters()
    assert torch.equal(logits(pretrained(out)), logits(model.bfloat16()))


def test_a_tie_that_the_loader_would_not_make_is_written_twice(ckpt, run, out):
    model = tiny("gpt2")
    ckpt.save(1, {"model": model})
    model.config.tie_word_embeddings = False
    ckpt.save(2, {"model": model})
    ckptd.export(run, out)
    assert "lm_head.weight" in exported(out)
    assert torch.equal(logits(pretrained(out)), logits(model))


def test_a_tie_that_was_undone_is_kept_apart(ckpt, run, out):
    model = tiny("gpt2")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    ckpt.save(1, {"model": model})
    ckptd.export(run, out)
    assert torch.equal(logits(pretrained(out)), logits(model))


def test_a_model_inside_the_users_wrapped_module_is_reached_by_key(ckpt, run, out):
    model = tiny("t5")
    own = torch.nn.ModuleDict({"t5": torch.nn.DataParallel(model), "head": torch.nn.Linear(2, 2)})
    ckpt.save(1, {"model": torch.nn.DataParallel(own)})
    for key in ("model/t5", "model.t5", "t5"):
        ckptd.export(run, out / key, key=key)
        assert torch.equal(logits(pretrained(out / key)), logits(model))
    ckptd.export(run, out / "whole")
    assert listing(out / "whole") == ["model.safetensors"]
    assert {"t5.lm_head.weight", "t5.shared.weight", "head.bias"} < exported(out / "whole").keys()
    with pytest.raises(ckptd.NotFoundError, match=r"below 'bert'.*'model', 'model/t5'$"):
        ckptd.export(run, out, key="bert")


def test_a_state_dict_takes_the_config_of_a_plain_side_file(ckpt, run, out):
    model = tiny("gpt2")
    model.config.architectures = ["GPT2LMHeadModel"]
    files = {"config.json": model.config.to_json_string(), "merges.txt": "a b", "notes": "mine"}
    ckpt.save(1, {"state_dict": model.state_dict()}, files=files)
    ckptd.export(run, out)
    assert listing(out) == ["config.json", "merges.txt", "model.safetensors"]
    assert torch.equal(logits(pretrained(out)), logits(model))


def test_each_save_has_the_config_of_its_moment(ckpt, run, out):
    model = tiny("gpt2")
    model.config.notes = {"list": [1.0]}
    before = copy.deepcopy(vars(model.config))
    ckpt.save(1, {"a": {"b": model}}, files={"config.json": "of the user's own program"})
    assert vars(model.config) == before
    model.config.notes["list"].append(2)
    ckpt.save(2, {"a": {"b": model.half()}})
    assert set(ckptd.load_files(run)) == {"config@a.b.json", "generation_config@a.b.json"}
    for step, dtype, notes in ((1, "float32", "[1.0]"), (2, "float16", "[1.0, 2]")):
        ckptd.export(run, out, step, force=True)
        config = json.loads((out / "config.json").read_text())
        assert (config["dtype"], str(config["notes"]["list"])) == (dtype, notes)


def test_a_config_that_cannot_be_saved_costs_one_warning_and_no_save(ckpt, run):
    odd, model = tiny("gpt2"), tiny("gpt2")
    odd.config.callback = lambda: None
    files = {f"file{number}": "" for number in range(63)}
    with pytest.warns(ckptd.CheckpointWarning) as caught:
        ckpt.save(1, {"odd": odd, "model": model}, files=files)
    ckpt.save(2, {"odd": odd, "model": model}, files=files)
    first, second = (str(warning.message) for warning in caught)
    assert "'odd' is saved without all of its config" in first
    assert "'model' is saved without its config" in second
    assert ckptd.load_files(run).keys() == files.keys()


def _trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 10)
    return model


def _lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)


def _base():
    return tiny("llama", num_key_value_heads=2)


@pytest.mark.parametrize(
    ("config", "name", "wrap"),
    [
        (_lora(task_type="CAUSAL_LM"), "default", ckptd.Trainable),
        (_lora(use_dora=True, modules_to_save=["lm_head"]), "other", ckptd.Trainable),
        (_lora(), "default", lambda model: model),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "default", None),
    ],
)
def test_an_adapter_is_exported_as_peft_saves_it(ckpt, run, out, config, name, wrap):
    model = _trained(peft.get_peft_model(_base(), config, name))
    ckpt.save(1, {"model": (wrap or ckptd.Trainable)(model)})
    ckptd.export(run, out, max_shard_bytes=1)
    assert listing(out) == ["adapter_config.json", "adapter_model.safetensors"]
    assert exported(out).keys() == peft.get_peft_model_state_dict(model, None, name).keys()
    assert torch.equal(logits(peft.PeftModel.from_pretrained(_base(), out)), logits(model))
    assert not torch.equal(logits(_base()), logits(model))


def test_an_adapter_inside_a_transformers_model_takes_unfrozen_weights_along(ckpt, run, out):
    model = _base()
    model.add_adapter(_lora())
    ckpt.save(1, {"model": ckptd.Trainable(model)})
    model.model.norm.weight.requires_grad_(True)
    ckpt.save(2, {"model": ckptd.Trainable(_trained(model))})
    ckptd.export(run, out)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(_base(), out)), logits(model))


def test_an_imported_adapter_is_exported_as_an_adapter(run, out):
    model = _trained(peft.get_peft_model(_base(), _lora()))
    model.save_pretrained(run.parent / "stock")
    ckptctl = Path(ckptd.__file__).parent / "bin/ckptctl"
    subprocess.run([ckptctl, "import", run.parent / "stock", run, "--step", "0"], check=True)
    ckptd.export(run, out)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(_base(), out)), logits(model))


def test_a_half_frozen_adapter_is_whole_and_one_that_peft_computes_is_refused(ckpt, run, out):
    half_frozen = peft.get_peft_model(_base(), _lora())
    for name, parameter in half_frozen.named_parameters():
        parameter.requires_grad_("lora_B" in name)
    encoder = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    )
    ckpt.save(1, {"a": ckptd.Trainable(half_frozen), "b": peft.get_peft_model(_base(), encoder)})
    ckptd.export(run, whole := out.with_name("whole"), key="a")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(_base(), whole)), logits(half_frozen))
    with pytest.raises(ckptd.UnsupportedError, match="call its save_pretrained"):
        ckptd.export(run, out, key="b")
    assert not out.exists()


def test_a_model_without_its_frozen_weights_is_warned_about(ckpt, run, out):
    model = tiny("gpt2")
    model.transformer.h.requires_grad_(False)
    ckpt.save(1, {"model": ckptd.Trainable(model)})
    with pytest.warns(ckptd.CheckpointWarning, match="without its frozen parameters"):
        ckptd.export(run, out)

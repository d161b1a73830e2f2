"""The stock format, the choice between it and ckptd's, and the ways from one to the other."""

import json
import os
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import transformers
from python_support import assert_same

import ckptd
from ckptd.adapters.transformers import Trainer, _compat, formats

from frameworks.transformers.transformers_training import (
    DATA,
    At,
    arguments,
    assert_holds,
    build,
    build_model,
    build_tokenizer,
    damage,
    train,
    weights,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

PACKS = {"ckptd_options": {"format": "ckptd"}}


def kinds(run):
    return [each.kind for each in ckptd.checkpoints(run)]


def unbroken(run, **options):
    return weights(train(run.parent / "unbroken", stock=True, save_strategy="no", **options))


@pytest.mark.parametrize("lora", [False, True])
def test_the_folder_is_the_stock_one_and_a_manifest(run, lora):
    for kind, directory in ((transformers.Trainer, run / "stock"), (Trainer, run / "ours")):
        args = arguments(directory, max_steps=1)
        trainer = kind(
            build_model(lora), args, train_dataset=DATA, processing_class=build_tokenizer()
        )
        trainer.train()
    stock, ours = (run / name / "checkpoint-1" for name in ("stock", "ours"))
    added = {"manifest.json", "rank-00000.jsonl", *["frozen_base.pt"] * lora}
    assert set(os.listdir(ours)) == set(os.listdir(stock)) | added
    for path in (*stock.glob("*.json"), *stock.glob("*.md")):
        assert (ours / path.name).read_text() == path.read_text()
    if lora:
        loaded = peft.PeftModel.from_pretrained(build_model(), ours)
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(ours)
    assert_same(dict(loaded.state_dict()), weights(trainer))
    assert len(transformers.AutoTokenizer.from_pretrained(ours)) == 37


@pytest.mark.oldest
@pytest.mark.parametrize("lora", [False, True])
def test_the_stock_trainer_resumes_it_and_finds_its_best(run, lora):
    train(run, stop=3, best=3, lora=lora)
    state = json.loads((run / "checkpoint-3/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(run / "checkpoint-3")
    options = {"lora": lora, "best": 3, "load_best_model_at_end": False}
    resumed = train(run, stock=True, resume=True, **options)
    assert resumed.began == 3
    assert_same(weights(resumed), unbroken(run, **options))


def test_both_formats_have_the_same_keys(run):
    train(run / "stock", stop=1)
    train(run / "packs", stop=1, **PACKS)
    stock, packs = ckptd.load(run / "stock"), ckptd.load(run / "packs")
    assert set(stock) == set(packs) == {"model", "optimizer", "lr_scheduler", "rng"}
    assert_same(stock["optimizer"], packs["optimizer"])
    assert_same(stock["model"], {key: packs["model"][key] for key in stock["model"]})


@pytest.mark.parametrize("options", [{"codec": "lz4"}, {"overlap": True}], ids=str)
def test_an_option_of_ckptds_format_selects_it_and_the_run_keeps_it(run, options):
    train(run, stop=1, ckptd_options=options)
    train(run, stop=2, resume=True)
    train(run, stop=3, resume=True, ckptd_options={"format": "stock"})
    trainer = train(run, stop=4, resume=True)
    assert kinds(run) == ["packs", "packs", "captured", "captured"]
    assert_same(weights(trainer), unbroken(run, stop=4))


@pytest.mark.parametrize("order", [("stock", "ckptd"), ("ckptd", "stock")], ids=str)
def test_damage_is_passed_over_into_the_other_format(run, order):
    train(run, stop=1, ckptd_options={"format": order[0]})
    train(run, stop=2, resume=True, ckptd_options={"format": order[1]})
    damage(run, 2)
    with pytest.warns(ckptd.CheckpointWarning, match="checkpoint-2"):
        trainer = train(run, resume=True, save_strategy="no")
    assert trainer.began == 1
    assert_same(weights(trainer), unbroken(run))


def test_the_stock_trainer_refuses_packs_also_where_they_replace_stock_files(run):
    train(run, stop=2)
    (run / "checkpoint-2/notes.txt").write_text("mine")
    train(run, stop=2, resume=run / "checkpoint-1", **PACKS)
    assert (run / "checkpoint-2/notes.txt").read_text() == "mine"
    with pytest.raises(ValueError, match="Can't find a valid checkpoint"):
        train(run, stock=True, resume=True)


def test_a_damaged_best_checkpoint_is_not_loaded(run):
    trainer = build(run, best=1, max_steps=2)
    trainer.add_callback(
        At("on_step_end", 2, lambda _: (trainer.checkpointer.wait(), damage(run, 1)))
    )
    with pytest.raises(ckptd.DamagedError, match="checkpoint-1"):
        trainer.train()


def test_a_best_checkpoint_whose_optimizer_was_deleted_is_loaded_and_others_rotate(run):
    options = {"best": 2, "save_total_limit": 3}
    train(run, stop=3, **options)
    for step in (1, 2):
        for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
            (run / f"checkpoint-{step}" / name).unlink()
    trainer = train(run, resume=True, **options)
    assert ckptd.steps(run) == [2, 7, 8]
    assert_same(weights(trainer), unbroken(run, stop=2, best=2))


def test_the_weights_of_a_best_checkpoint_without_its_optimizer_are_checked(run):
    train(run, stop=3, best=2)
    (run / "checkpoint-2/optimizer.pt").unlink()
    damage(run, 2)
    with pytest.raises(ckptd.DamagedError, match=r"checkpoint-2/model\.safetensors"):
        train(run, resume=True, best=2)


def test_what_on_save_changes_in_the_folder_is_no_damage(run):
    class Slims(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            model.save_pretrained(folder := run / f"checkpoint-{state.global_step}")
            (folder / "training_args.bin").unlink()

    with pytest.warns(ckptd.CheckpointWarning, match="Slims.on_save may use"):
        train(run, Slims, stop=3, lora=True, save_total_limit=2)
    assert ckptd.steps(run) == [2, 3]
    assert not (Path(ckptd.verify(run)) / "training_args.bin").exists()
    resumed = train(run, resume=True, lora=True, save_total_limit=2)
    assert ckptd.steps(run) == [7, 8]
    assert_same(weights(resumed), unbroken(run, lora=True))


def test_what_a_subclass_writes_beside_the_folder_reaches_output_dir(run):
    class Notes(Trainer):
        def _save(self, output_dir, state_dict=None):
            super()._save(output_dir, state_dict)
            Path(output_dir).with_name("latest.txt").write_text(Path(output_dir).name)

    Notes(build_model(), arguments(run, max_steps=2), train_dataset=DATA).train()
    assert (run / "latest.txt").read_text() == "checkpoint-2"


def test_a_command_that_a_subclass_starts_in_a_save_finds_whole_files(run):
    class Copies(Trainer):
        def _save(self, output_dir, state_dict=None):
            os.kill(pid := self.checkpointer.stats.daemon_pid, signal.SIGSTOP)
            threading.Timer(0.3, os.kill, [pid, signal.SIGCONT]).start()
            super()._save(output_dir, state_dict)
            subprocess.run(["cp", "-r", f"{output_dir}/.", run.parent / "copy"], check=True)

    trainer = Copies(build_model(), arguments(run, max_steps=1), train_dataset=DATA)
    trainer.train()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(run.parent / "copy")
    assert_same(dict(loaded.state_dict()), weights(trainer))


@pytest.mark.parametrize("lora", [False, True])
def test_the_first_save_finds_its_slots_ready(run, lora):
    sizes = {"vocab_size": 37, "n_positions": 6, "n_embd": 256, "n_layer": 2, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    adapter = peft.LoraConfig(r=256, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, adapter) if lora else model
    trainer, seen = Trainer(model, arguments(run, max_steps=2), train_dataset=DATA), []

    def look(_):
        ours = {name for name in sys.modules if name.startswith("ckptd")}
        seen.append((trainer.checkpointer.stats.slot_bytes, ours))

    trainer.add_callback(At("on_step_end", 1, look))
    trainer.add_callback(At("on_save", 2, look))
    trainer.train()
    assert seen[0] == seen[1]
    saved_bytes = ckptd.checkpoints(run)[0].raw_bytes
    assert saved_bytes < seen[0][0] < 1.1 * saved_bytes + (4 << 20)


@pytest.mark.parametrize("layout", ["FSDP1", "tensor, context", "XLA", "SageMaker", "has sharded"])
def test_a_layout_that_packs_do_not_know_gets_stock_files(run, monkeypatch, layout):
    """None of these starts on a CPU, so the Trainer only claims it."""
    trainer, fsdp1 = build(run), SimpleNamespace(fsdp_plugin=SimpleNamespace(fsdp_version=1))
    owner, name, value = {
        "FSDP1": (trainer, "accelerator", SimpleNamespace(state=fsdp1)),
        "tensor, context": (trainer, "get_tp_size", lambda: 2),
        "XLA": (formats, "is_torch_xla_available", lambda: True),
        "SageMaker": (formats, "is_sagemaker_mp_enabled", lambda: True),
        "has sharded": (trainer, "is_distributed_loading_by_transformers", True),
    }[layout]
    monkeypatch.setattr(owner, name, value, raising=False)
    assert formats.default(trainer, run_has_packs=True) == "stock"
    with pytest.raises(ckptd.UnsupportedError, match=f'{layout}.* use format="stock"'):
        formats.check_packs_fit(trainer)


@pytest.mark.oldest
@pytest.mark.parametrize("lora", [False, True])
def test_the_stock_trainer_resumes_a_converted_checkpoint(run, lora):
    options = {"lora": lora, "best": 2, "restore_callback_states_from_checkpoint": True}
    train(run, transformers.EarlyStoppingCallback(3), stop=3, **options, **PACKS)
    converter = build(run, **options)
    path = converter.to_stock(run / "checkpoint-3", new := run.parent / "converted")
    assert (path, kinds(new)) == (str(new / "checkpoint-3"), ["captured", "captured"])
    assert not hasattr(converter, "began")  # no callback has run

    for loads_best in (False, True):
        options["load_best_model_at_end"] = loads_best
        stopping = transformers.EarlyStoppingCallback(3)
        resumed = train(new, stopping, stock=True, resume=path, **options)
        assert (resumed.began, resumed.state.global_step) == (3, 5)
        assert_same(weights(resumed), unbroken(run, **options, stop=2 if loads_best else 5))


def test_converting_refuses_what_is_stock_already_and_the_runs_own_folder(run):
    trainer = train(run, stop=1)
    assert_holds(run, trainer)
    with pytest.raises(ckptd.InvalidError, match='not a checkpoint of format "ckptd"'):
        trainer.to_stock(run / "checkpoint-1", run.parent / "new")
    train(run, stop=2, resume=True, **PACKS)
    with pytest.raises(ckptd.InvalidError, match="choose another output_dir"):
        trainer.to_stock(run / "checkpoint-2", run)


def test_a_missing_private_name_is_an_error_at_import(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_scaler")
    with pytest.raises(ImportError, match=r"it has no Trainer\._save_scaler"):
        runpy.run_path(_compat.__file__)

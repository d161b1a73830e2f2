"""The Trainer's own options, in one process."""

import json
import os
import re
import resource
import shutil
import signal
import threading
import warnings
from functools import partial

import peft
import pytest
import torch
import transformers
from python_support import assert_same, how_runs_ended, wait_until

import ckptd
from ckptd.adapters.transformers import CheckpointMixin, Trainer, _compat

from frameworks.transformers.transformers_training import (
    DATA,
    At,
    arguments,
    assert_holds,
    build,
    build_model,
    build_tokenizer,
    damage,
    format_options,
    stop_after,
    train,
    weights,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate", "each_format")


def assert_is_stock(trainer, **options):
    """Evaluating draws random numbers, so a run with `best` is compared with another."""
    directory = os.path.join(trainer.args.output_dir, "../unbroken")
    stock = train(directory, stock=True, save_strategy="no", **options)
    assert_same(weights(trainer), weights(stock))


def folders(directory):
    found = [path for path in directory.glob("checkpoint-*") if not path.suffix]
    assert not any(path.is_symlink() for path in found)
    return sorted(int(path.name.split("-")[1]) for path in found)


def limit_files(trainer, size_bytes):
    """From now on, the test's daemon cannot write a larger file."""
    pid = trainer.checkpointer.stats.daemon_pid
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size_bytes, resource.RLIM_INFINITY))


def fail_from(trainer, step):
    def act(_):
        trainer.checkpointer.wait()
        limit_files(trainer, 100)

    trainer.add_callback(At("on_step_end", step, act))


@pytest.mark.parametrize(
    "options",
    [
        {"save_steps": 3},
        {"save_steps": 2, "save_total_limit": 2},
        {"save_total_limit": 3, "best": 2},
        {"save_total_limit": 1, "best": 3, "lora": True},
        {"save_strategy": "best", "best": 3},
        {"save_strategy": "epoch", "per_device_train_batch_size": 8, "save_total_limit": 3},
    ],
    ids=str,
)
def test_options_keep_what_the_stock_trainer_keeps(run, options):
    ours, stock = train(run, **options), train(run.parent / "stock", stock=True, **options)
    assert folders(run) == ckptd.steps(run) == folders(run.parent / "stock")
    assert_same(weights(ours), weights(stock))
    if "best" in options:
        assert ours.state.best_model_checkpoint == str(run / f"checkpoint-{options['best']}")


@pytest.mark.oldest
@pytest.mark.parametrize("stop", [3, 4], ids=["within an epoch", "between epochs"])
def test_resuming_is_exact(run, stop):
    options = {"gradient_accumulation_steps": 2, "save_total_limit": 3}
    train(run, stop=stop, **options)
    assert_is_stock(train(run, resume=True, **options), **options)
    assert ckptd.steps(run) == [6, 7, 8]


def test_a_path_may_be_an_older_checkpoint_of_any_run_or_a_copy(run):
    train(run, stop=4)
    shutil.copytree(run / "checkpoint-2", run.parent / "copy")
    for name, path in (("a", run / "checkpoint-2"), ("b", run.parent / "copy")):
        assert_is_stock(train(run.parent / name, resume=path))
        assert ckptd.steps(run.parent / name) == [3, 4, 5, 6, 7, 8]
    assert_is_stock(train(run, resume=str(run / "checkpoint-2"), save_total_limit=2))
    assert folders(run) == ckptd.steps(run) == [7, 8]


def test_a_relaunch_removes_nothing_older_and_its_steps_are_told_apart(run):
    train(run, stop=2)
    with pytest.warns(ckptd.CheckpointWarning, match="new lineage"):
        train(run, stop=2, learning_rate=1.0, save_total_limit=1)
    assert ckptd.steps(run) == [1, 2, 2]
    assert_is_stock(train(run, resume=run / "000002-step-2", save_strategy="no"))


def test_a_folder_may_mix_stock_checkpoints_with_ours(run, each_format):
    train(run, stock=True, stop=3, best=2)
    (run / "checkpoint-3/trainer_state.json").unlink()  # as if its job had been killed
    with (
        pytest.warns(ckptd.CheckpointWarning, match="neither counts nor removes"),
        pytest.warns(ckptd.CheckpointWarning, match=r"kept as checkpoint-3\.stock"),
    ):
        train(run, resume=True, stop=3, best=2, save_total_limit=2)
    assert [each.path for each in ckptd.checkpoints(run)] == [str(run / "checkpoint-3")]
    assert (run / "checkpoint-3.stock/model.safetensors").exists()
    assert (run / "checkpoint-3/model.safetensors").exists() == (each_format == "stock")

    assert_is_stock(train(run, resume=True, best=2), stop=2, best=2)
    assert ckptd.steps(run) == [3, 4, 5, 6, 7, 8]
    assert_is_stock(train(run, resume=True), best=2)


def test_output_dir_may_hold_a_model_from_a_stock_run(run):
    train(run, stock=True, stop=2).save_model()
    assert_is_stock(train(run, resume=True))
    assert ckptd.steps(run) == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("stock", [True, False], ids=["stock", "ours"])
def test_a_higher_step_that_an_earlier_job_left_is_not_the_latest(run, stock):
    train(run, stock=stock, stop=4, learning_rate=1.0)
    warnings.filterwarnings("ignore", r".*(new lineage|kept as checkpoint-\d\.stock)")
    train(run, stop=2)
    last = transformers.trainer_utils.get_last_checkpoint(run)
    with pytest.warns(ckptd.CheckpointWarning, match="checkpoint-4 has the highest step"):
        train(run, resume=last, save_strategy="no")
    passed_over = "checkpoint-4 .* passed over" if stock else "checkpoint-4.* earlier lineage"
    with pytest.warns(ckptd.CheckpointWarning, match=passed_over):
        trainer = train(run, resume=True)
    assert_is_stock(trainer)


def test_a_stock_checkpoint_that_was_saved_since_is_the_latest(run):
    train(run, stop=1)
    train(run, stock=True, stop=3, save_steps=3)
    last = transformers.trainer_utils.get_last_checkpoint(run)
    train(run, resume=last, save_strategy="no")
    assert_is_stock(train(run, resume=True))
    assert ckptd.steps(run) == [1, 6, 8]


@pytest.mark.parametrize("options", [{}, {"ignore_data_skip": True}], ids=str)
def test_a_trainer_trains_again_from_get_last_checkpoint(run, options):
    ends = []
    for directory, stock in ((run, False), (run.parent / "stock", True)):
        trainer = train(directory, stock=stock, stop=3, save_total_limit=2, **options)
        trainer.train(transformers.trainer_utils.get_last_checkpoint(directory))
        ends.append(weights(trainer))
    assert_same(*ends)
    assert folders(run) == ckptd.steps(run) == [7, 8]


def write_model(model, args, state):
    folder = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
    assert os.path.isfile(os.path.join(folder, "trainer_state.json"))
    model.save_pretrained(os.path.join(folder, "extra"))


class WritingCallback(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **_):
        write_model(model, args, state)


class WritingTrainer(Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        write_model(model, self.args, self.state)


@pytest.mark.parametrize(
    ("kind", "callbacks"), [(Trainer, [WritingCallback]), (WritingTrainer, [])]
)
def test_code_that_runs_after_a_save_may_use_its_folder(run, kind, callbacks):
    args = arguments(run, save_total_limit=2)
    options = {"callbacks": callbacks, "ckptd_options": format_options()}
    trainer = kind(build_model(), args, train_dataset=DATA, **options)
    trainer.add_callback(stop_after(3))
    with pytest.warns(ckptd.CheckpointWarning, match="Writing.* needs_checkpoint") as seen:
        trainer.train()
    assert sum("needs_checkpoint" in str(each.message) for each in seen) == 1
    assert folders(run) == ckptd.steps(run) == [2, 3]
    loaded = transformers.GPT2LMHeadModel.from_pretrained(run / "checkpoint-3/extra")
    assert_same(dict(loaded.state_dict()), weights(trainer))
    assert_is_stock(train(run, resume=True))


def test_the_search_for_a_batch_size_resumes_each_attempt(run):
    def overflow(_):
        if trainer._train_batch_size > 1:
            raise RuntimeError("CUDA out of memory.")

    train(run, stop=2)
    trainer = build(run, auto_find_batch_size=True, save_total_limit=2, stop=5)
    trainer.add_callback(At("on_step_begin", 3, overflow))
    trainer.train(True)
    assert (trainer._train_batch_size, ckptd.steps(run)) == (1, [4, 5])


@pytest.mark.oldest
def test_a_damaged_latest_checkpoint_is_passed_over_unless_it_is_named(run):
    options = {"per_device_train_batch_size": 8}  # so that the older one is in an earlier epoch
    train(run, save_steps=3, stop=6, **options)
    damage(run, 6)
    with pytest.raises(ckptd.DamagedError):
        train(run, resume=str(run / "checkpoint-6"), **options)
    with pytest.warns(ckptd.CheckpointWarning, match="checkpoint-6"):
        trainer = train(run, resume=True, save_steps=3, save_total_limit=3, **options)
    assert_is_stock(trainer, **options)
    assert folders(run) == [3, 6, 8]


def test_a_damaged_trainer_state_is_passed_over(run):
    train(run, stop=3)
    (run / "checkpoint-3/trainer_state.json").write_text('{"global_step": 7}')
    with pytest.warns(ckptd.CheckpointWarning, match="checkpoint-3"):
        trainer = train(run, resume=True)
    assert_is_stock(trainer)


def test_what_cannot_be_resumed_is_an_error(run, each_format):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        train(run, resume=True)
    with pytest.raises(ckptd.NotFoundError, match="checkpoint-9 is not a Trainer's checkpoint"):
        train(run, resume=str(run / "checkpoint-9"))
    train(run, stop=1)
    errors = {"ckptd": (ckptd.MismatchError, "lora_A"), "stock": (ValueError, "parameter group")}
    with pytest.raises(errors[each_format][0], match=errors[each_format][1]):
        train(run, resume=True, lora=True)
    damage(run, 1)
    with pytest.raises(ckptd.DamagedError):
        train(run, resume=True)
    with ckptd.Checkpointer(run) as checkpointer, pytest.warns(match="new lineage"):
        checkpointer.save(2, {"x": 1})
    with pytest.raises(ckptd.NotFoundError, match="no Trainer saved it"):
        train(run, resume=True)


def test_early_stopping_keeps_its_count(run):
    options = {"best": 1, "restore_callback_states_from_checkpoint": True}
    train(run, transformers.EarlyStoppingCallback(3), stop=3, **options)
    resumed = train(run, transformers.EarlyStoppingCallback(3), resume=True, **options)
    assert resumed.state.global_step == 4
    assert_is_stock(resumed, stop=1)


def test_save_only_model_resumes_as_stock_does_but_says_so(run):
    stock = partial(train, run.parent / "stock", stock=True, save_only_model=True)
    stock(stop=3)
    train(run, save_only_model=True, stop=3)
    assert list(ckptd.load(run)) == ["model"]
    with pytest.warns(ckptd.CheckpointWarning, match="optimizer and schedule start anew"):
        resumed = train(run, resume=True)
    assert_same(weights(resumed), weights(stock(resume=True)))


def test_an_adapter_with_frozen_weights_is_saved_whole_without_its_base(run):
    trainer = build(run, lora=True, stop=1)
    trainer.model.get_submodule("transformer.h.0.attn.c_attn.lora_A").requires_grad_(False)
    trainer.train()
    assert [re.findall("lora_.", key) for key in ckptd.load(run)["model"]] == [
        ["lora_A"],
        ["lora_B"],
    ]


@pytest.mark.parametrize("best", [None, 2, 5])
def test_added_tokens_and_a_layer_that_was_frozen_later_come_back(run, best):
    options = {"lora": "grown", "best": best}
    train(run, stop=4, **options)
    resumed = train(run, resume=True, model_seed=2, **options)
    assert_is_stock(resumed, stop=best, **options)


def test_another_base_is_refused_before_a_step(run):
    train(run, lora=True, stop=2)
    with pytest.raises(ckptd.MismatchError, match=r"(?s)wte.weight.* needs the same base") as error:
        train(run, lora=True, resume=True, base_seed=1)
    assert "strict" not in str(error.value)
    assert ckptd.steps(run) == [1, 2]


@pytest.mark.parametrize("each_format", ["ckptd"], indirect=True)
def test_the_best_adapter_is_loaded_over_a_base_that_has_changed_since(run, each_format):
    trainer = build(run, lora=True, best=2, max_steps=4)
    norm = trainer.model.get_submodule("transformer.ln_f")
    trainer.add_callback(At("on_step_end", 3, lambda _: norm.bias.data.add_(1)))
    with pytest.warns(ckptd.CheckpointWarning, match=r"ln_f\.bias"):
        trainer.train()
    best = dict(ckptd.load(run, 2)["model"])
    assert_same({key: weights(trainer)[key] for key in best}, best)


@pytest.mark.parametrize("uses_folder", [False, True])
def test_a_checkpoint_has_the_tokenizer_as_it_was_at_that_step(run, uses_folder):
    class Rewrites(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            (run / f"checkpoint-{state.global_step}/tokenizer_config.json").write_text("{}")

    tokenizer = build_tokenizer()
    trainer = Trainer(
        build_model(),
        arguments(run, max_steps=2),
        train_dataset=DATA,
        processing_class=tokenizer,
        ckptd_options=format_options(),
    )
    trainer.add_callback(At("on_step_end", 2, lambda _: tokenizer.add_tokens(["<new>"])))
    if uses_folder:
        warnings.filterwarnings("ignore", "Rewrites.on_save")
        trainer.add_callback(Rewrites)
    trainer.train()
    for step in (1, 2):
        loaded = transformers.AutoTokenizer.from_pretrained(run / f"checkpoint-{step}")
        assert ("<new>" in loaded.get_added_vocab()) == (step == 2)
    assert json.loads(ckptd.load_files(run)["trainer_state.json"])["global_step"] == 2


def test_configs_and_arguments_get_back_what_to_dict_has_converted(ckpt, run):
    def build_state(dtype, schedule, split):
        options = {"lr_scheduler_type": schedule, "accelerator_config": {"split_batches": split}}
        return {"config": transformers.GPT2Config(dtype=dtype), "args": arguments(run, **options)}

    ckpt.save(1, saved := build_state(torch.bfloat16, "cosine", True))
    for dtype in (None, torch.float32):
        ckpt.restore(live := build_state(dtype, "linear", False))
        assert live["config"].dtype is torch.bfloat16
        assert live["args"].lr_scheduler_type is saved["args"].lr_scheduler_type
        assert live["args"].accelerator_config == saved["args"].accelerator_config


@pytest.mark.parametrize("order", [1, -1])
def test_the_mixin_serves_a_subclass_whose_save_model_stays_stock(run, order):
    kind = type("Mixed", (CheckpointMixin, transformers.Seq2SeqTrainer)[::order], {})
    args = arguments(run, transformers.Seq2SeqTrainingArguments, max_steps=2)
    trainer = kind(build_model(), args, train_dataset=DATA)
    trainer.train()
    trainer.save_model()
    assert ckptd.steps(run) == [1, 2]
    loaded = transformers.GPT2LMHeadModel.from_pretrained(run)
    assert_same(dict(loaded.state_dict()), weights(trainer))
    assert os.path.samefile(trainer.last_checkpoint(), run / "checkpoint-2")
    trainer.checkpointer.close()


@pytest.mark.oldest
@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_exports(run, lora):
    trained = train(run, lora=lora, stop=2).model.eval()
    ckptd.export(run / "checkpoint-2", out := run.parent / "exported")
    if lora:
        loaded = peft.PeftModel.from_pretrained(build_model(), out)
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_same(dict(loaded.state_dict()), dict(trained.state_dict()))
    tokens = DATA[0]["input_ids"][None]
    assert torch.equal(loaded.eval()(tokens).logits, trained(tokens).logits)


def test_rotation_best_and_latest_wait_for_a_stopped_daemon(run):
    trainer, seen = build(run, best=3, save_total_limit=1, max_steps=3), []

    def stop(_):
        trainer.checkpointer.wait()
        os.kill(trainer.checkpointer.stats.daemon_pid, signal.SIGSTOP)

    def look(pid):
        seen.extend([folders(run), transformers.trainer_utils.get_last_checkpoint(run)])
        os.kill(pid, signal.SIGCONT)

    def look_later(_):
        threading.Timer(0.3, look, [trainer.checkpointer.stats.daemon_pid]).start()

    trainer.add_callback(At("on_step_end", 3, stop))
    trainer.add_callback(At("on_save", 3, look_later))
    trainer.train()
    assert seen == [[2], str(run / "checkpoint-2")]
    assert folders(run) == [3]
    assert_is_stock(trainer, max_steps=3, best=3)


def test_monitors_tell_a_crash_from_an_end(run, socket_path):
    with pytest.raises(ZeroDivisionError):
        train(run, At("on_step_end", 3, lambda _: 1 / 0))
    assert how_runs_ended(socket_path) == ["died"]
    train(run, resume=True)
    assert how_runs_ended(socket_path) == ["closed"]


def test_a_failed_last_save_removes_nothing_and_is_raised(run):
    trainer = build(run, best=3, save_total_limit=1, max_steps=3)
    fail_from(trainer, 3)
    with pytest.raises(ckptd.StorageError, match="step 3"):
        trainer.train()
    assert folders(run) == ckptd.steps(run) == [2]
    assert json.loads(ckptd.load_files(run)["trainer_state.json"])["best_global_step"] == 2


def test_a_lost_best_leaves_the_best_before_it(run):
    trainer = build(run, best=3, save_total_limit=2, ckptd_options={"on_error": "warn"})
    fail_from(trainer, 3)

    def mend(_):
        wait_until(lambda: trainer.checkpointer.stats.saves_failed)
        limit_files(trainer, resource.RLIM_INFINITY)

    trainer.add_callback(At("on_step_end", 4, mend))
    with pytest.warns(ckptd.CheckpointWarning) as seen:
        trainer.train()
    assert "checkpoint-3, was lost" in str(seen[-1].message)
    assert folders(run) == ckptd.steps(run) == [2, 8]
    assert_is_stock(trainer, stop=2, best=3)


def test_the_save_on_sigterm_returns_only_when_durable(run):
    trainer, seen = build(run, enable_jit_checkpoint=True, save_strategy="no"), []

    def preempt(_):
        os.kill(pid := trainer.checkpointer.stats.daemon_pid, signal.SIGSTOP)
        threading.Timer(0.3, os.kill, [pid, signal.SIGCONT]).start()
        os.kill(os.getpid(), signal.SIGTERM)

    trainer.add_callback(At("on_pre_optimizer_step", 2, preempt))
    trainer.add_callback(At("on_step_end", 3, lambda _: seen.append(folders(run))))
    trainer.train()
    assert (seen, trainer.state.global_step) == ([[3]], 3)
    assert_is_stock(train(run, resume=True))


def test_the_save_on_sigterm_has_what_later_callbacks_did_in_that_step(run):
    class Shrinks(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.transformer.ln_f.weight.data.mul_(0.5)

    preempt = At("on_pre_optimizer_step", 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    stopped = train(run, preempt, Shrinks, enable_jit_checkpoint=True, save_strategy="no")
    assert_holds(run, stopped)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ckptd_options": {"format": "zip"}}, "format must be"),
        ({"ckptd_options": {"format": "stock", "codec": "lz4"}}, "codec needs"),
        ({"save_on_each_node": True}, "all nodes share"),
        ({"ckptd_options": {"keep_last": 1}}, "save_total_limit"),
        ({"ckptd_options": {"on_busy": "skip"}}, "skip the best"),
    ],
)
def test_options_that_cannot_work_are_refused_at_set_up(run, options, words):
    with pytest.raises(ckptd.Error, match=words):
        build(run, **options)


def test_compat_lists_the_private_methods_that_are_overridden_or_called():
    ours = [cls for cls in Trainer.__mro__ if cls.__module__.startswith("ckptd.")]
    overridden = {name for cls in ours for name in vars(cls) if hasattr(transformers.Trainer, name)}
    assert {name for name in overridden if name[0] == "_" != name[1]} == set(_compat.OVERRIDDEN)
    assert all(hasattr(transformers.Trainer, name) for name in (*_compat.SAVERS, *_compat.LOADERS))

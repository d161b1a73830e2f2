"""Trainer subclasses with saving and loading code of their own, TRL's among them."""

import itertools
import warnings
from pathlib import Path

import datasets
import huggingface_hub
import peft
import pytest
import torch
import transformers
import trl
from python_support import assert_same

import ckptd
from ckptd.adapters.transformers import CheckpointMixin

from frameworks.transformers.transformers_training import (
    DATA,
    TOKENS,
    arguments,
    build_model,
    build_tokenizer,
    damage,
    format_options,
    stop_after,
    weights,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate", "each_format")

SAVERS = ("_save", "save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
LOADERS = (
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_rng_state",
)
EXTRA = "extra/factor.pt"


class Decaying(transformers.Trainer):
    """Has state that the stock Trainer knows nothing of."""

    factor = 1.0

    def training_step(self, *args):
        self.factor *= 0.9
        for group in self.optimizer.param_groups:
            group["weight_decay"] = self.factor
        return super().training_step(*args)

    def write(self, folder):
        Path(folder, EXTRA).parent.mkdir(parents=True, exist_ok=True)
        torch.save(self.factor, Path(folder, EXTRA))

    def read(self, folder):
        self.factor = torch.load(Path(folder, EXTRA))


def keeping(saver, loader):
    """A subclass of Decaying that writes its state in one method and reads it in another."""

    def save(self, folder, *args, **kwargs):
        getattr(super(kind, self), saver)(folder, *args, **kwargs)
        self.write(folder)

    def load(self, folder, *args):
        getattr(super(kind, self), loader)(folder, *args)
        self.read(folder)

    kind = type("Keeping", (Decaying,), {saver: save, loader: load})
    return kind


class WritesAfter(keeping("evaluate", "_load_rng_state")):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        self.write(Path(self.args.output_dir, f"checkpoint-{self.state.global_step}"))


class WritesBefore(keeping("evaluate", "_load_rng_state")):
    def _save_checkpoint(self, model, trial):
        self.write(Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}"))
        super()._save_checkpoint(model, trial)


class ReadsInTrain(keeping("_save", "evaluate")):
    """Looks for its file itself, and takes no trial."""

    def train(self, resume_from_checkpoint=None):
        if resume_from_checkpoint:
            self.read(Path(self.args.output_dir, "checkpoint-3"))
        return super().train(resume_from_checkpoint)


class KeepsInState(Decaying):
    """Keeps its state beside the callbacks'."""

    def training_step(self, *args):
        self.factor = self.state.stateful_callbacks.get("factor", 1.0)
        loss = super().training_step(*args)
        self.state.stateful_callbacks["factor"] = self.factor
        return loss


class OwnFormat(transformers.Trainer):
    """Never calls the stock code for the model."""

    def _save(self, output_dir, state_dict=None):
        Path(output_dir).mkdir(exist_ok=True)
        torch.save(self.model.state_dict(), Path(output_dir, "own.pt"))

    def _load_from_checkpoint(self, folder):
        self.model.load_state_dict(torch.load(Path(folder, "own.pt")))

    def _load_best_model(self):
        self._load_from_checkpoint(self.state.best_model_checkpoint)


class Restarts(transformers.Trainer):
    """Changes a weight after loading, and takes from the stock files only the schedule."""

    def _load_from_checkpoint(self, folder):
        super()._load_from_checkpoint(folder)
        self.model.transformer.ln_f.bias.data.zero_()

    def _load_optimizer_and_scheduler(self, folder):
        self.lr_scheduler.load_state_dict(torch.load(Path(folder, "scheduler.pt")))


def mixed(kind, order=1):
    def __init__(self, *args, **kwargs):
        super(both, self).__init__(*args, ckptd_options=format_options(), **kwargs)

    both = type("Mixed", (CheckpointMixin, kind)[::order], {"__init__": __init__})
    return both


def train(kind, directory, resume=None, stop=None, **options):
    warnings.filterwarnings("ignore", ".* so training waits for")
    args = arguments(directory, max_steps=5, **options)
    trainer = kind(build_model(), args, train_dataset=DATA, eval_dataset=DATA[:2])
    trainer.add_callback(stop_after(stop))
    trainer.train(resume)
    return trainer


def assert_resumes_as_stock(kind, run, order=1, **options):
    ends = []
    for each, directory in ((kind, run.parent / "stock"), (mixed(kind, order), run)):
        train(each, directory, stop=3, **options)
        ends.append(weights(train(each, directory, resume=True, **options)))
    assert_same(*ends)
    assert not list(run.glob(".trainer-*"))


@pytest.mark.parametrize(
    ("saver", "loader", "order"), list(zip(SAVERS, itertools.cycle(LOADERS), (1, -1, 1, -1, 1)))
)
def test_extra_state_comes_back(run, saver, loader, order, each_format):
    assert_resumes_as_stock(keeping(saver, loader), run, order)
    assert ckptd.steps(run) == [1, 2, 3, 4, 5]
    assert (run / "checkpoint-5" / EXTRA).is_file()
    assert (run / "checkpoint-5/model.safetensors").exists() == (each_format == "stock")


@pytest.mark.parametrize(
    "kind", [WritesAfter, WritesBefore, ReadsInTrain, KeepsInState, OwnFormat, Restarts]
)
def test_other_overrides_resume_as_stock(run, kind):
    assert_resumes_as_stock(kind, run, save_total_limit=2)
    assert sorted(path.name for path in run.glob("checkpoint-*")) == [
        "checkpoint-4",
        "checkpoint-5",
    ]
    assert ckptd.steps(run) == [4, 5]


def test_an_own_loader_gets_the_best_checkpoint(run):
    best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    best |= {"greater_is_better": True, "load_best_model_at_end": True, "save_total_limit": 2}
    assert_resumes_as_stock(OwnFormat, run, **best)
    assert ckptd.steps(run) == [1, 5]


@pytest.mark.parametrize("loader", LOADERS[:2])
def test_extra_state_goes_back_with_the_rest_after_damage(run, loader):
    kind = keeping("_save", loader)
    train(mixed(kind), run, stop=3)
    damage(run, 3)
    with pytest.warns(ckptd.CheckpointWarning, match="checkpoint-3"):
        resumed = train(mixed(kind), run, resume=True)
    assert_same(weights(resumed), weights(train(kind, run.parent / "stock", save_strategy="no")))


def text(row):
    return " ".join(f"w{token}" for token in row.tolist())


def longer(completions, **_):
    return [float(len(each)) for each in completions]


PAIRS = [
    {"prompt": text(r[:2]), "chosen": f" {text(r[2:4])}", "rejected": f" {text(r[4:])}"}
    for r in TOKENS
]
ROWS = {
    "SFT": [{"text": text(row[:5])} for row in TOKENS],
    "DPO": PAIRS,
    "GRPO": [{"prompt": text(row[:2])} for row in TOKENS],
}
SAMPLING = {"num_generations": 2, "max_completion_length": 3}


@pytest.mark.parametrize(
    ("method", "lora", "options"),
    [
        ("SFT", False, {}),
        ("SFT", True, {}),
        ("DPO", False, {}),
        ("DPO", True, {}),
        ("DPO", False, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("GRPO", True, SAMPLING),
        ("GRPO", False, SAMPLING | {"use_adaptive_entropy": True, "entropy_target": 9.0}),
    ],
    ids=str,
)
def test_trl_resumes_its_unbroken_run(run, monkeypatch, method, lora, options, each_format):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("CI", "1")  # TRL then reports no usage
    build_model().save_pretrained(base := run.parent / "base")
    stock = getattr(trl, f"{method}Trainer")
    has_state = "use_adaptive_entropy" in options
    if has_state and each_format == "ckptd":
        warnings.filterwarnings("ignore", ".* so training waits for")

    def end(kind, directory, resume=None, stop=None):
        torch.manual_seed(bool(resume))
        config = getattr(trl, f"{method}Config")
        extras = {"reward_funcs": longer} if method == "GRPO" else {}
        if lora:
            extras["peft_config"] = peft.LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM")
        trainer = kind(
            str(base),
            args=arguments(directory, config, max_steps=4, bf16=False, **options),
            train_dataset=datasets.Dataset.from_list(ROWS[method]),
            processing_class=build_tokenizer(),
            callbacks=[stop_after(stop)],
            **extras,
        )
        trainer.train(resume)
        return weights(trainer)

    halfway = end(mixed(stock), run, stop=2)
    resumed = end(mixed(stock), run, resume=True)
    assert_same(resumed, end(stock, run.parent / "stock"))
    if each_format == "stock" and not lora and "sync_ref_model" not in options:
        assert_same(resumed, end(stock, run.parent / "back", resume=str(run / "checkpoint-2")))
    assert not all(torch.equal(resumed[key], halfway[key]) for key in resumed)
    assert ckptd.steps(run) == [1, 2, 3, 4]
    assert (run / "README.md").is_file()
    assert (run / "checkpoint-4/entropy_ctrl_state.json").is_file() == has_state

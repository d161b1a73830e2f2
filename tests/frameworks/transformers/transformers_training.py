"""A tiny GPT-2 under a Trainer. As a script: STRATEGY, then a JSON list of runs to make in turn."""

import gc
import json
import os
import signal
import sys
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path

import accelerate
import peft
import pytest
import tokenizers
import torch
import transformers
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

import ckptd
from ckptd.adapters.transformers import CheckpointMixin, Trainer

ZERO3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 10_000,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
TOKENS = torch.randint(37, (16, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def build_model(lora=False, base_seed=0, model_seed=1):
    """With `lora="grown"` it gains tokens from `model_seed`, and its last norm trains too."""
    torch.manual_seed(base_seed)
    sizes = {"vocab_size": 37, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    if not lora:
        return model
    if lora == "grown":
        model.name_or_path = tempfile.mkdtemp(dir=os.environ["TMPDIR"])  # as if loaded from there
        config.to_json_file(Path(model.name_or_path, "config.json"))
        torch.manual_seed(model_seed)
        model.resize_token_embeddings(40, mean_resizing=False)
    adapter = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, adapter)
    model.get_submodule("transformer.ln_f").requires_grad_(lora == "grown")
    return model


def build_tokenizer():
    words = {f"w{number}": number for number in range(37)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w1"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="w0", eos_token="w0", pad_token="w0"
    )


def arguments(directory, kind=transformers.TrainingArguments, **options):
    defaults = {
        "max_steps": 8,
        "save_steps": 1,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "optim": "adamw_torch",
        "use_cpu": True,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "logging_strategy": "no",
        "report_to": [],
    }
    return kind(str(directory), **defaults | options)


class At(transformers.TrainerCallback):
    """Calls `act(control)` at an event of one step."""

    needs_checkpoint = False

    def __init__(self, event, step, act):
        def handle(args, state, control, **_):
            if state.global_step == step:
                act(control)

        setattr(self, event, handle)


def stop_after(step):
    return At("on_step_end", step, lambda control: setattr(control, "should_training_stop", True))


class _FreezesNorm(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step >= 2:
            model.get_submodule("transformer.ln_f").requires_grad_(False)

    on_train_begin = on_step_end


class Scaled(transformers.Trainer):
    """Its loss has a factor of each rank's own, which it saves beside the generators."""

    factor = 1.0

    def compute_loss(self, model, *args, **kwargs):
        self.factor *= 0.9 - 0.2 * self.args.process_index if model.training else 1
        loss = super().compute_loss(model, *args, **kwargs)
        return loss * self.factor if model.training else loss

    def _save_rng_state(self, output_dir):
        super()._save_rng_state(output_dir)
        torch.save(self.factor, Path(output_dir, f"factor-{self.args.process_index}.pt"))

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.factor = torch.load(Path(checkpoint, f"factor-{self.args.process_index}.pt"))

    def _load_from_checkpoint(self, *args):
        super()._load_from_checkpoint(*args)


def format_options():
    """As the fixture `each_format` has chosen."""
    return {"format": chosen} if (chosen := os.environ.get("TEST_FORMAT")) else {}


def damage(run, step):
    """Flips a byte in the middle of that step's largest file of tensors."""
    folder = run / f"checkpoint-{step}"
    path = max([*folder.glob("*.pack"), *folder.glob("*.safetensors")], key=os.path.getsize)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)


class _Began(transformers.TrainerCallback):
    def __init__(self, trainer):
        self._trainer = trainer

    def on_train_begin(self, args, state, control, **_):
        self._trainer.began = state.global_step


def build(directory, stock=False, lora=False, best=None, stop=None, ckptd_options=None, **options):
    """With `best`, every step is evaluated, and that one scores best.

    After `train`, the Trainer's `began` is the step that it resumed from.
    """
    ckptd_options = {"timeout": 30} | format_options() | (ckptd_options or {})
    extras = {} if stock else {"ckptd_options": ckptd_options}
    if best is not None:
        scoring = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "distance"}
        options = scoring | {"greater_is_better": False, "load_best_model_at_end": True} | options
        options["load_best_model_at_end"] &= options.get("save_strategy") != "no"
        extras["eval_dataset"] = DATA[:2]
        extras["compute_metrics"] = lambda _: {"distance": abs(trainer.state.global_step - best)}
    seeds = {key: options.pop(key) for key in ("base_seed", "model_seed") if key in options}
    kind = transformers.Trainer if stock else Trainer
    if options.pop("scaled", False):
        kind = Scaled if stock else type("Mixed", (CheckpointMixin, Scaled), {})
    trainer = kind(
        build_model(lora, **seeds), arguments(directory, **options), train_dataset=DATA, **extras
    )
    trainer.add_callback(_Began(trainer))
    if lora == "grown":
        trainer.add_callback(_FreezesNorm)
    if stop is not None:
        trainer.add_callback(stop_after(stop))
    return trainer


def train(directory, *callbacks, resume=None, **options):
    trainer = build(directory, **options)
    for callback in callbacks:
        trainer.add_callback(callback)
    trainer.train(resume)
    return trainer


def weights(trainer):
    """Whole, under any strategy."""
    if trainer.is_deepspeed_enabled:
        return trainer.accelerator.get_state_dict(trainer.model_wrapped)
    return {
        key: value.full_tensor() if hasattr(value, "full_tensor") else value.clone()
        for key, value in trainer.model.state_dict().items()
    }


def assert_holds(checkpoint, trainer):
    """The stock format has another order, and one name for tied weights."""
    saved, live = ckptd.load(checkpoint)["model"], weights(trainer)
    assert live.keys() - saved.keys() <= {"lm_head.weight"}
    assert all(torch.equal(tensor, live[key]) for key, tensor in saved.items())


def _shard_on_cpus(trainer):
    """Accelerate chooses FSDP only on accelerators, though it works on CPU ranks."""
    state = trainer.accelerator.state
    state.distributed_type = accelerate.PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT"
    )
    trainer.is_fsdp_enabled = True


def _run(strategy, directory, result=None, resume=None, sigterm_at=None, notes=False, **options):
    to_stock = options.pop("to_stock", None)
    if "zero" in options or strategy == "zero3":
        config = ZERO3 | {"zero_optimization": ZERO3["zero_optimization"] | options.pop("zero", {})}
        # Accelerate sets up DeepSpeed's ranks only on accelerators.
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.PartialState(cpu=True).distributed_type = DistributedType.DEEPSPEED
        options |= {"deepspeed": config, "use_cpu": False}
        options["accelerator_config"] = {"use_configured_state": True}
    trainer = build(directory, **options)
    if strategy == "fsdp2":
        _shard_on_cpus(trainer)
    if sigterm_at and trainer.args.process_index == trainer.args.world_size - 1:
        trainer.add_callback(At("on_step_begin", sigterm_at - 1, _terminate))
    if notes and trainer.is_world_process_zero():
        trainer.add_callback(_Notes())
    if to_stock:
        trainer.to_stock(to_stock, f"{directory}-converted")
        return
    trainer.train(trainer.last_checkpoint() is not None if resume == "if any" else resume)
    wrapped = trainer.model_wrapped
    final = {"weights": weights(trainer), "step": trainer.state.global_step}
    final["wrapper"], final["ranks"] = type(wrapped).__name__, trainer.args.world_size
    if result and trainer.is_world_process_zero():
        torch.save(final, Path(result))


class _Notes(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        Path(args.output_dir, f"checkpoint-{state.global_step}/notes.txt").touch()
        Path(args.output_dir, f"checkpoint-{state.global_step}/training_args.bin").write_text("new")


def _terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    warnings.simplefilter("error", ckptd.CheckpointWarning)
    expected = ".*(stock checkpoints|is busy|_Notes.on_save|Mixed.save_model|is restored on)"
    warnings.filterwarnings("default", expected, ckptd.CheckpointWarning)
    for run in json.loads(sys.argv[2]):
        if run.get("resume") == "if any":  # a kill may have cost a save, which is warned of
            warnings.simplefilter("default", ckptd.CheckpointWarning)
        gc.freeze()  # the frameworks collect garbage many times in setting up
        refusal = run.pop("refusal", None)
        with pytest.raises((ckptd.Error, ValueError), match=refusal) if refusal else nullcontext():
            _run(sys.argv[1], **run)

"""Trains a tiny T5 under Accelerate, with dropout, shuffling and gradient accumulation."""

import argparse
import os
import signal
from pathlib import Path

import torch
from accelerate import (
    Accelerator,
    DataLoaderConfiguration,
    DeepSpeedPlugin,
    DistributedType,
    FullyShardedDataParallelPlugin,
    PartialState,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import T5Config, T5ForConditionalGeneration

import ckptd

BATCHES = 9  # of an epoch on each rank; odd, so that its last step accumulates only one
EXACT = {"use_stateful_dataloader": True, "use_seedable_sampler": True}
ZERO3 = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10000, "sub_group_size": 10000},
}


def tiny_t5():
    sizes = {"vocab_size": 31, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0, use_cache=False))


def load_t5(folder):
    model, report = T5ForConditionalGeneration.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


class Wrapper(torch.nn.Module):
    """A user's own module around the model."""

    def __init__(self):
        super().__init__()
        self.t5 = tiny_t5()

    def forward(self, **batch):
        return self.t5(**batch)


class Tally:
    """A registered object whose state differs between ranks."""

    def __init__(self):
        self.batches = []

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def make_accelerator(strategy="plain", **loading):
    """Accelerate chooses FSDP, and DeepSpeed on several ranks, only where there are GPUs."""
    options = {
        "gradient_accumulation_steps": 2,
        "dataloader_config": DataLoaderConfiguration(**loading),
    }
    if strategy == "zero3":
        PartialState(cpu=True)
        return Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=ZERO3), **options)
    accelerator = Accelerator(cpu=True, **options)
    if strategy == "fsdp2":
        accelerator.state.distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["T5Block"],
        )
    return accelerator


class Training:
    def __init__(self, accelerator, seed=0, make_model=Wrapper, **loader_options):
        rows = 2 * BATCHES * accelerator.num_processes
        tokens = torch.randint(1, 31, (rows, 5), generator=torch.Generator().manual_seed(0))
        torch.manual_seed(seed)
        model = make_model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.97**step)
        loader = DataLoader(tokens, batch_size=2, shuffle=True, **loader_options)
        prepared = accelerator.prepare(model, optimizer, scheduler, loader)
        self.model, self.optimizer, self.scheduler, self.loader = prepared
        self.accelerator, self.tally = accelerator, Tally()
        self.state = {"accelerator": accelerator}
        accelerator.register_for_checkpointing(self.tally)
        torch.manual_seed(seed + accelerator.process_index)

    def micro_step(self, batch):
        self.tally.batches.append(batch.tolist())
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(self.model(input_ids=batch, labels=batch).loss)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self.accelerator.sync_gradients

    def steps(self, done=0, *, epochs):
        """Yields the number of each optimizer step once it is taken."""
        for _ in range(self.loader.iteration, epochs):
            for batch in self.loader:
                if self.micro_step(batch):
                    done += 1
                    yield done

    def result(self):
        named = self.accelerator.unwrap_model(self.model).named_parameters(remove_duplicate=False)
        return {"weights": {name: whole(p) for name, p in named}, "batches": self.tally.batches}


def whole(parameter):
    if hasattr(parameter, "ds_id"):
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(parameter).detach().clone()
    return getattr(parameter, "full_tensor", parameter.clone)().detach()


def add_hooks(accelerator, seen):
    """As in many scripts, the main process writes and every rank reads."""

    def save(models, weights, folder):
        if accelerator.is_main_process:
            Path(folder, "extra").mkdir()
            Path(folder, "extra/note").write_text("from the hook")

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(
        lambda models, folder: seen.append(Path(folder, "extra/note").read_text())
    )


def train_with_checkpoints(training, options):
    accelerator, seen = training.accelerator, []
    add_hooks(accelerator, seen)
    with ckptd.Checkpointer(options.run, keep_last=2, timeout=60) as ckpt:
        ckpt.should_stop()
        last = ckpt.restore(training.state)
        assert seen == ([] if last is None else ["from the hook"])
        print(f"resumed from {last}", flush=True)
        assert last or ckpt.prepare(training.state).future_bytes > 0
        for step in training.steps(last or 0, epochs=options.epochs):
            if step == options.preempt_at and accelerator.is_last_process:
                os.kill(os.getpid(), signal.SIGTERM)
            stopping = ckpt.should_stop()
            if step % options.save_every and not stopping:
                continue
            ticket = ckpt.save(step, training.state)
            if stopping:
                ticket.wait()
                os._exit(0)  # nothing that happens at exit may be needed


def check_strategy(training, strategy):
    parameter = next(training.model.parameters())
    assert hasattr(parameter, "ds_id") == (strategy == "zero3")
    assert hasattr(parameter, "full_tensor") == (strategy == "fsdp2")
    assert isinstance(training.model, DistributedDataParallel) == (strategy == "ddp")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("strategy")
    parser.add_argument("results", type=Path)
    parser.add_argument("--run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--preempt-at", type=int)
    parser.add_argument("--save-every", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args()
    training = Training(make_accelerator(options.strategy, **EXACT), options.seed)
    check_strategy(training, options.strategy)
    if options.run:
        train_with_checkpoints(training, options)
    else:
        list(training.steps(epochs=options.epochs))
    options.results.mkdir(parents=True, exist_ok=True)
    torch.save(training.result(), options.results / f"{training.accelerator.process_index}.pt")
    training.accelerator.end_training()


if __name__ == "__main__":
    main()

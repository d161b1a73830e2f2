"""Teaches a small T5 to reverse a sequence. Stop it at any time, and the same command resumes it.

python train.py runs/reverse
accelerate launch train.py runs/reverse
"""

import argparse
from typing import Any

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, TensorDataset
from transformers import T5Config, T5ForConditionalGeneration

import ckptd

SAVE_EVERY = 4


def prepare(accelerator: Accelerator) -> tuple[Any, ...]:
    torch.manual_seed(0)
    tokens = torch.randint(1, 32, (256, 8))
    loader = DataLoader(TensorDataset(tokens, tokens.flip(1)), batch_size=16, shuffle=True)
    sizes = {"vocab_size": 32, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    return tuple(accelerator.prepare(model, optimizer, loader))


def train(directory: str, epochs: int) -> None:
    loading = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True)
    accelerator = Accelerator(gradient_accumulation_steps=2, dataloader_config=loading)
    model, optimizer, loader = prepare(accelerator)
    state = {"accelerator": accelerator}

    with ckptd.Checkpointer(directory, keep_last=3) as ckpt:
        ckpt.should_stop()  # from here on, SIGTERM asks for a last save
        step = ckpt.restore(state) or 0
        ckpt.prepare(state)  # so that the first save is as fast as the rest
        for _ in range(loader.iteration, epochs):
            for inputs, labels in loader:
                with accelerator.accumulate(model):
                    loss = model(input_ids=inputs, labels=labels).loss
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                if not accelerator.sync_gradients:
                    continue
                step += 1
                accelerator.print(f"step {step}: loss {loss.item()}")
                stopping = ckpt.should_stop()
                if stopping or step % SAVE_EVERY == 0:
                    ckpt.save(step, state)
                if stopping:
                    return  # leaving the block waits until the save is durable


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    train(options.directory, options.epochs)

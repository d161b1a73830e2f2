"""Trains a small GPT-2 on the bytes of a text, and carries on from its last checkpoint.

    python finetune.py runs/a
    torchrun --nproc-per-node=2 finetune.py runs/b

Kill it at any time and run it again. On SIGTERM it saves the step that it is at, and stops.
Each checkpoint is a stock folder, which from_pretrained reads.
It needs torch, transformers 5 and accelerate, and downloads nothing.
"""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments, set_seed

from ckptd.adapters.transformers import Trainer  # in place of transformers.Trainer

WINDOW_BYTES = 32


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path, help="the directory for checkpoints")
    parser.add_argument("--text", type=Path, default=Path(__file__))
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    set_seed(0)
    sizes = {
        "vocab_size": 256,
        "n_positions": WINDOW_BYTES,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 2,
    }
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    windows = torch.tensor(list(options.text.read_bytes())).unfold(0, WINDOW_BYTES, 4)
    arguments = TrainingArguments(
        str(options.run),
        max_steps=options.steps,
        learning_rate=1e-3,
        save_steps=5,
        save_total_limit=2,
        enable_jit_checkpoint=True,
        use_cpu=not torch.cuda.is_available(),
    )
    data = [{"input_ids": window, "labels": window} for window in windows]
    trainer = Trainer(model, arguments, train_dataset=data)

    last = trainer.last_checkpoint()
    print(f"resuming from {last}" if last else "starting afresh")
    trainer.train(resume_from_checkpoint=last is not None)
    trainer.save_model(str(options.run / "final"))


if __name__ == "__main__":
    main()

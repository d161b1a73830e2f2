"""Fine-tunes distilgpt2 on a short text, and carries on from its last checkpoint if there is one.

    python finetune.py runs/a                   an unbroken run
    python finetune.py runs/b --kill-after 4    dies by SIGKILL as soon as that save returns
    python finetune.py runs/b                   resumes, and prints the same digest as the first

On SIGTERM or SIGUSR1 it saves the step that it is at, and stops. It needs torch and transformers.
"""

import argparse
import hashlib
import os
import signal
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckptd

BATCH_SIZE = 2
WINDOW_TOKENS = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", help="the directory for checkpoints")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("text.txt"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--save-every", type=int, default=4, metavar="STEPS")
    parser.add_argument("--kill-after", type=int, metavar="STEP", help="a step that is saved")
    return parser.parse_args()


def draw_batch(tokens: torch.Tensor) -> torch.Tensor:
    starts = torch.randint(len(tokens) - WINDOW_TOKENS, (BATCH_SIZE, 1))
    return tokens[starts + torch.arange(WINDOW_TOKENS)]


def digest(model: torch.nn.Module) -> str:
    hasher = hashlib.sha256()
    for tensor in model.state_dict().values():
        hasher.update(tensor.cpu().numpy().tobytes())
    return hasher.hexdigest()


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text()))
    model = AutoModelForCausalLM.from_pretrained(args.model).to(args.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=args.steps)

    # Dropout and the choice of batches draw random numbers, so the generators are state too.
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "rng": ckptd.RngState(),
    }
    with ckptd.Checkpointer(args.run, keep_last=2) as ckpt:
        ckpt.should_stop()  # from here on, the two signals no longer kill this process
        last = ckpt.restore(state)
        print("starting afresh" if last is None else f"resumed from step {last}", flush=True)
        ckpt.prepare(state)

        for step in range((last or 0) + 1, args.steps + 1):
            batch = draw_batch(tokens).to(args.device)
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

            stopping = ckpt.should_stop()
            if stopping or step % args.save_every == 0 or step == args.steps:
                started = time.perf_counter()
                ckpt.save(step, state, metrics={"loss": loss})
                if step == args.kill_after:
                    ckpt.fence()  # returns at once, unless a copy from a GPU is under way
                    os.kill(os.getpid(), signal.SIGKILL)
                print(f"  save stalled for {time.perf_counter() - started:.3f} s", flush=True)
            if stopping:
                print(f"stopping after step {step}")
                return

    print(f"weights {digest(model)}")


if __name__ == "__main__":
    main()

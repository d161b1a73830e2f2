"""A run in which everything is random. As a program: RUN LAST_STEP, after which it is killed."""

import os
import random
import signal
import sys

import numpy as np
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import ckptd

STEPS_PER_EPOCH = 8


def build(seed=0, own_generator=False, **loader_options):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    rows = torch.arange(STEPS_PER_EPOCH * 16.0).sin().view(-1, 4)
    generator = torch.Generator().manual_seed(seed) if own_generator else None
    return {
        "rng": ckptd.RngState(),
        "data": StatefulDataLoader(rows, 4, shuffle=True, generator=generator, **loader_options),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=3),
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30),
        "optimizer": optimizer,
        "model": model,
    }


def train_step(state, step, batch):
    noisy = batch * random.gauss(1, 0.1) + np.random.normal(0, 0.1)
    loss = (state["model"](noisy) - batch.sum(1, keepdim=True)).square().mean()
    overflow = float("inf") if step % 7 == 2 else 1  # the scaler skips this step and backs off
    state["scaler"].scale(loss * overflow).backward()
    state["scaler"].step(state["optimizer"])
    state["scaler"].update()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def train(state, last_step, ckpt=None):
    """Resumes if it can, and saves after `last_step`."""
    step = 0
    if ckpt is not None:
        step = ckpt.restore(state) or 0
        ckpt.prepare(state)
    while True:
        for batch in state["data"]:
            step += 1
            train_step(state, step, batch)
            if step == last_step:
                if ckpt is not None:
                    ckpt.save(step, state)
                return state


if __name__ == "__main__":
    checkpointer = ckptd.Checkpointer(sys.argv[1])
    train(build(), int(sys.argv[2]), checkpointer)
    os.kill(os.getpid(), signal.SIGKILL)

"""Ends with two saves that await their fence, after changing the weights of the second."""

import sys

import torch

import ckptd

runs = [ckptd.Checkpointer(f"{sys.argv[1]}/{name}", overlap=True) for name in ("kept", "changed")]
for ckpt in runs:
    model = torch.nn.Linear(512, 512)
    ckpt.save(1, {"model": model, "optimizer": torch.optim.SGD(model.parameters())})
torch.nn.init.zeros_(model.weight)

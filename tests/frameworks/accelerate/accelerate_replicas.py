"""Ranks whose weights differ: under DDP the first rank's are saved, and under LocalSGD each's."""

import sys

import torch
from accelerate.local_sgd import LocalSGD

import ckptd

from frameworks.accelerate.accelerate_training import EXACT, Training, make_accelerator

accelerator = make_accelerator(**EXACT)
training = Training(accelerator)
weight = next(training.model.parameters()).detach()
weight.fill_(accelerator.process_index)

with ckptd.Checkpointer(sys.argv[1], timeout=60) as ckpt:
    ckpt.save(1, training.state).wait()
    weight.fill_(7)
    assert ckpt.restore(training.state) == 1
    assert torch.all(weight == 0)
    weight.fill_(accelerator.process_index)
    with LocalSGD(accelerator, training.model, local_sgd_steps=8):
        ckpt.save(2, training.state).wait()
        weight.fill_(7)
        assert ckpt.restore(training.state) == 2
        assert torch.all(weight == accelerator.process_index)
accelerator.end_training()

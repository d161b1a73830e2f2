"""Overlapped saves of torch's CUDA tensors. test_overlap.py runs this, simulated and on a GPU."""

import os
import sys
from ctypes import c_size_t, c_void_p

import cuda_machine as machine
import pytest
import torch
from cuda_scenarios import overwrite_later, use_last_device, values

import ckptd


def take(memory, places):
    """Reads only those words, since the memory between two tensors may be no allocation's."""
    places, words = places.cpu(), torch.empty(places.shape, dtype=torch.int64)
    for number, place in enumerate(places.flatten().tolist()):
        target, source = words.data_ptr() + 8 * number, memory.data_ptr() + 8 * place
        machine.process.cuda_sim_read(c_void_p(target), c_void_p(source), c_size_t(8))
    return words.to(memory.device)


os.environ.pop("LD_PRELOAD", None)  # the daemon needs no simulator
if machine.IS_SIMULATED:
    machine.supply_kernels()
    (library := torch.library.Library("aten", "IMPL")).impl("take", take, "CUDA")

device, run = use_last_device(), sys.argv[1]
with torch.cuda.stream(torch.cuda.Stream()), ckptd.Checkpointer(run, overlap=True) as ckpt:
    weights = [values(0).cuda().requires_grad_() for _ in range(2)]
    state = {"weights": weights, "optimizer": torch.optim.SGD(weights)}
    queued = [overwrite_later(weights[1].detach(), 1)]
    ckpt.save(1, state).wait()

    ticket = ckpt.save(2, state)
    with torch.autograd._unsafe_preserve_version_counter(weights[1]):  # as a replayed graph does
        queued.append(overwrite_later(weights[1].detach(), 2))
    with (
        torch.cuda.stream(torch.cuda.Stream()),
        pytest.raises(ckptd.InvalidError, match="'weights/1' was changed in place"),
    ):
        ticket.wait()
assert ckptd.steps(run) == [1]
assert torch.equal(ckptd.load(run)["weights"][1], values(1))
assert machine.contexts() == {device}

"""One huge tensor, and very many small ones, with few descriptors allowed."""

import contextlib
import resource

import numpy as np
import psutil
import pytest
import torch

import ckptd

pytestmark = pytest.mark.slow

GIB = 2**30
DESCRIPTORS = 256


@pytest.fixture(autouse=True)
def few_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextlib.contextmanager
def open_limited(run):
    """The daemon is held to the limit too, even if it has raised its own."""
    with ckptd.Checkpointer(run) as ckpt:
        resource.prlimit(ckpt.stats.daemon_pid, resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
        yield ckpt


def assert_only_marks(tensor, marks):
    values = tensor.numpy()
    assert values[marks].tolist() == list(range(1, len(marks) + 1))
    assert np.count_nonzero(values) == len(marks)


@pytest.mark.usefixtures("warnings_allowed")  # that there is only one slot
def test_a_tensor_of_over_four_gibibytes(run, monkeypatch):
    if psutil.virtual_memory().available < 10 * GIB:
        pytest.skip("needs 10 GiB of free memory")
    monkeypatch.setenv("CKPTD_MEMORY", str(5 * GIB))  # one slot
    size = 4 * GIB + 2**20 + 3
    marks = [0, *(edge + i for edge in (2 * GIB, 4 * GIB) for i in range(-3, 3)), size - 1]
    huge = torch.from_numpy(np.zeros(size, np.uint8))  # pages that are only read take no memory
    huge[marks] = torch.arange(1, len(marks) + 1, dtype=torch.uint8)
    with open_limited(run) as ckpt:
        ckpt.save(1, {"huge": huge, "after": torch.arange(5)})

    loaded = ckptd.load(run)
    assert loaded["huge"].shape == (size,)
    assert_only_marks(loaded["huge"], marks)
    assert loaded["after"].tolist() == [0, 1, 2, 3, 4]

    loaded["huge"][marks] = loaded["huge"][:: 2**20 - 1] = 255
    with open_limited(run) as ckpt:
        assert ckpt.restore(loaded) == 1
    assert_only_marks(loaded["huge"], marks)


def test_a_hundred_thousand_small_tensors(run):
    values = torch.arange(300_000.0).view(-1, 3)
    keys = [f"experts.{i}.weight" for i in range(len(values))]
    with open_limited(run) as ckpt:
        ckpt.save(1, {key: row.clone() for key, row in zip(keys, values, strict=True)})

    loaded = ckptd.load(run)
    tensors = list(loaded.values())
    assert list(loaded) == keys
    assert torch.equal(torch.stack(tensors), values)

    torch._foreach_zero_(tensors)
    with open_limited(run) as ckpt:
        assert ckpt.restore(loaded) == 1
    assert torch.equal(torch.stack(tensors), values)

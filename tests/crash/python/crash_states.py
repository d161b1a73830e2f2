"""States that tell which step they are from. The tests' child processes import this too."""

import os
import signal

import numpy as np

MIB = 2**20


def state_at(step, size_bytes=MIB):
    """Incompressible, and different in every element from any other step's."""
    noise = np.random.default_rng(0).integers(2**32, size=size_bytes // 4, dtype=np.uint32)
    return {"weights": noise + np.uint32(step), "step": step}


def blank(size_bytes=MIB):
    return {"weights": np.zeros(size_bytes // 4, np.uint32), "step": -1}


def assert_is_step(state, step):
    assert state["step"] == step
    assert np.array_equal(state["weights"], state_at(step, state["weights"].nbytes)["weights"])


def die():
    os.kill(os.getpid(), signal.SIGKILL)

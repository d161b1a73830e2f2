"""A job that resumes, and then does as each line of its input says. It answers each with a line."""

import json
import sys
import warnings

import numpy as np
from folder_model import DAMAGED, NOTHING, SERIAL_FILE

import ckptd

FROZEN = np.random.default_rng(0).random(20_000, dtype=np.float32)  # enough for a linked pack


def state_of(serial):
    weights = np.random.default_rng(serial).random(20_000, dtype=np.float32)
    return {"serial": np.array([serial]), "weights": weights, "frozen": FROZEN.copy()}


def serial_restored_by(restore):
    """A save's serial, NOTHING or DAMAGED."""
    state = {name: np.zeros_like(value) for name, value in state_of(0).items()}
    try:
        if restore(state) is None:
            return NOTHING
    except ckptd.EmptyError:
        return NOTHING
    except ckptd.DamagedError:
        return DAMAGED
    serial = int(state["serial"][0])
    assert all(np.array_equal(state[name], value) for name, value in state_of(serial).items())
    return serial


def main(run, keep_last):
    warnings.simplefilter("ignore", ckptd.CheckpointWarning)
    with ckptd.Checkpointer(run, keep_last=int(keep_last), timeout=60) as ckpt:
        resumed = serial_restored_by(ckpt.restore)
        print(json.dumps([resumed, ckpt.stats.restored_from_memory_bytes > 0]), flush=True)
        for line in sys.stdin:
            if order := json.loads(line):
                serial = order.pop("serial")
                ckpt.save(state=state_of(serial), files={SERIAL_FILE: str(serial)}, **order)
            else:
                ckpt.wait()
            print(ckpt.stats.daemon_pid, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Saves SIZE bytes of floats into RUN, back to back, until its standard input ends."""

import select
import sys

import numpy as np

import ckptd


def main(run: str, size_bytes: int) -> None:
    weights = np.random.default_rng().standard_normal(size_bytes // 4, dtype=np.float32)
    with ckptd.Checkpointer(run, keep_last=1) as checkpointer:
        checkpointer.prepare({"weights": weights})
        print("ready", flush=True)
        step = 0
        while not select.select([sys.stdin], [], [], 0)[0]:
            step += 1
            weights[::1024] = step  # so that no chunk is like the last save's
            checkpointer.save(step, {"weights": weights})


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

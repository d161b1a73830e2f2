"""Composes seeded cases, and compares ckptd's resume of each with the stock tool's.

As a script, it checks the cases of one path in a process of their own.
"""

import itertools
import os
import random
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

import ckptd

from frameworks.compared import differential_parts as parts
from frameworks.compared.differential_paths import PATHS, with_torch

CUTS = (0, 2, 4, 6)  # a job is rebuilt from another seed at each
SEED = int(os.environ.get("TEST_SEED", "1"))
ROUNDS = int(os.environ.get("TEST_ROUNDS", "1"))


class Case(NamedTuple):
    path: str
    memory_format: str
    blocks: tuple[str, ...]
    optimizer: str

    def __str__(self):
        return "+".join((self.path, self.memory_format, *self.blocks, self.optimizer))


def cases(path):
    """In each round, a path meets every block and every optimizer."""
    chance = random.Random(f"{SEED} {path}")

    def shuffled(names):
        return itertools.chain.from_iterable(
            chance.sample(list(names), len(names)) for _ in itertools.count()
        )

    usable = [name for name in parts.BLOCKS if path != "dcp" or name not in parts.BEYOND_DCP]
    blocks, optimizers, formats = map(shuffled, (usable, parts.OPTIMIZERS, parts.FORMATS))

    def memory_format(optimizer):
        """bitsandbytes makes parameters row-major as it steps, so no resume of others is exact.

        DeepSpeed's `initialize` fails on any others, as it broadcasts them.
        """
        return "row-major" if "bitsandbytes" in optimizer or path == "deepspeed" else next(formats)

    return [
        Case(path, memory_format(optimizer), (next(blocks), next(blocks)), optimizer)
        for optimizer in itertools.islice(optimizers, ROUNDS * len(parts.OPTIMIZERS))
    ]


def _run(case, cuts, path, *options):
    """Every loss, the last of them after the last update, and each trained parameter's bits."""
    losses = []
    with tempfile.TemporaryDirectory() as folder:
        for first, last in itertools.pairwise(cuts):
            model, optimizer = parts.build(case, seed=first)
            path(model, optimizer, first, last, Path(folder), *options)
            losses += model.losses
    losses.append(model(cuts[-1])["loss"].item())
    trained = [p.detach().contiguous() for p in model.parameters() if p.requires_grad]
    return repr(losses), [p.numpy().tobytes() for p in trained]


def _attempt(*arguments):
    try:
        return _run(*arguments)
    except (Exception, torch.distributed.checkpoint.CheckpointException) as error:
        return error


def check(case):
    """Returns how the case ended. Raises if ckptd falls short of the stock tool, or is wrong.

    Where the stock tool is exact, ckptd must be. Elsewhere it must be exact, or do as the stock
    tool does, or refuse.
    """
    path = PATHS[case.path]
    with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        unbroken = _run(case, (0, CUTS[-1]), with_torch)
        stock, ours = (_attempt(case, CUTS, path, is_stock) for is_stock in (True, False))
    if ours == unbroken:
        return "exact"
    if stock == unbroken and isinstance(ours, BaseException):
        raise ours
    assert stock != unbroken, f"{case}: the stock tool is exact, but not ckptd: {ours[0]}"
    if isinstance(ours, BaseException):
        if not isinstance(stock, BaseException) and not isinstance(ours, ckptd.Error):
            raise ours
        return "fails, and the stock tool is not exact"
    assert ours == stock, f"{case}: {ours[0]}, and unbroken {unbroken[0]}; stock: {stock!r:.300}"
    return "as the stock tool"


if __name__ == "__main__":
    for each in cases(sys.argv[1]):
        print(f"checked {each}: {check(each)}", flush=True)

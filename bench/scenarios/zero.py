"""Two CPU ranks under ZeRO-3 save by ckptd and by `engine.save_checkpoint`, in turn.

`measure` starts torchrun, whose ranks run this module.
"""

import importlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import ckptd

from bench.harness import system, workload
from bench.harness.results import Scenario, ratio_target
from bench.harness.torchrun import measure_stalls
from bench.harness.worker import BenchError

RANKS = 2
LIMIT = 0.333
THEIRS = "save_checkpoint"
TOKENS = 32
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000_000},
}


def _trained_engine(model_name: str) -> Any:
    deepspeed: Any = importlib.import_module("deepspeed")
    deepspeed.ops.__compatible_ops__ = {}  # its shared-memory collectives would be compiled first
    deepspeed.init_distributed("gloo")
    model, tokens = workload.model_and_tokens(model_name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]
    batch = tokens[None, dist.get_rank() * TOKENS :][:, :TOKENS]
    engine.backward(engine(batch, labels=batch).loss)
    engine.step()
    return engine


def _stall_s(save: Callable[[], object]) -> float:
    """The slowest rank's, since the next collective waits for it."""
    os.sync()
    dist.barrier()
    start = time.perf_counter()
    save()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def _rank(root: Path, model_name: str, rounds: int) -> None:
    engine = _trained_engine(model_name)
    state, masters = {"engine": engine}, engine.optimizer.fp32_partitioned_groups_flat
    stalls: dict[str, list[float]] = {"ckptd": [], THEIRS: []}
    with ckptd.Checkpointer(root / "ckptd", keep_last=1) as ckpt:
        raw_bytes = ckpt.prepare(state).state_bytes
        for step in range(rounds + 1):
            stalls["ckptd"].append(_stall_s(partial(ckpt.save, step, state)))
            ckpt.wait()
            system.wait_until_idle([ckpt.stats.daemon_pid])
            stalls[THEIRS].append(_stall_s(partial(engine.save_checkpoint, root / THEIRS)))
            if dist.get_rank() == 0:
                shutil.rmtree(root / THEIRS)
        saved = [master.detach().clone() for master in masters]
        for master in masters:
            master.detach().zero_()
        ckpt.restore(state)
    if not all(map(torch.equal, masters, saved)):
        raise BenchError("ckptd did not restore the weights that it had saved")
    if dist.get_rank() == 0:
        (root / "result.json").write_text(json.dumps({"stalls": stalls, "raw_bytes": raw_bytes}))
    dist.destroy_process_group()


def measure(root: Path, model_name: str, rounds: int) -> Scenario:
    samples, raw_bytes = measure_stalls(
        __name__,
        RANKS,
        root,
        [model_name, str(rounds)],
        {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": str(RANKS)},
    )
    name = f"ZeRO-3 stall / {THEIRS}"
    return Scenario(
        f"{model_name} with AdamW under ZeRO-3 in fp32, on {RANKS} CPU ranks of "
        f"{raw_bytes / 1e9:.2f} GB each.\nA stall is the slower rank's. "
        f"{THEIRS} returns without syncing, and ckptd's slots are prepared.",
        samples,
        [ratio_target(name, samples["ckptd"], samples[THEIRS], "stall_s", LIMIT)],
    )


if __name__ == "__main__":
    _rank(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))

"""Two CPU ranks under FSDP2 save by ckptd and by tuned `dcp.async_save`, in turn.

`measure` starts torchrun, whose ranks run this module.
"""

import gc
import json
import mmap
import os
import resource
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import ckptd

from bench.contenders.standard import TunedDcp
from bench.harness import system, workload
from bench.harness.results import Scenario, ratio_target
from bench.harness.torchrun import measure_stalls
from bench.harness.worker import BenchError

RANKS = 2
TOKENS = 32
THEIRS = "dcp-tuned"


def _trained_state(model_name: str) -> dict[str, Any]:
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model, tokens = workload.model_and_tokens(model_name)
    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    for blocks in [m for m in model.modules() if isinstance(m, torch.nn.ModuleList)]:
        for block in blocks:
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batch = tokens[None, dist.get_rank() * TOKENS :][:, :TOKENS]
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def _start() -> float:
    os.sync()
    dist.barrier()
    return time.perf_counter()


def _since(start: float) -> float:
    return time.perf_counter() - start


def _slowest(stalls: list[float]) -> list[float]:
    """The next collective waits for the slower rank."""
    seconds = torch.tensor(stalls)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.tolist()


def _take_turns(ckpt: ckptd.Checkpointer, state: dict[str, Any], root: Path, rounds: int) -> Any:
    """Both take the objects' state dicts within the time."""
    theirs = TunedDcp(root / THEIRS, {}, mmap.mmap(-1, 1))
    stalls: dict[str, list[float]] = {"ckptd": [], THEIRS: []}
    for step in range(rounds + 1):
        start = _start()
        ckpt.save(step, state)
        stalls["ckptd"].append(_since(start))
        ckpt.wait()
        system.wait_until_idle([ckpt.stats.daemon_pid])
        start = _start()
        theirs.state = {name: value.state_dict() for name, value in state.items()}
        theirs.save(step)
        stalls[THEIRS].append(_since(start))
        theirs.wait(step)
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(theirs.folder(step))
    return {name: _slowest(each) for name, each in stalls.items()}


def _check_restore(ckpt: ckptd.Checkpointer, state: dict[str, Any]) -> None:
    shards = [parameter.detach().to_local() for parameter in state["model"].parameters()]
    saved = [shard.clone() for shard in shards]
    for shard in shards:
        shard.zero_()
    ckpt.restore(state)
    if not all(map(torch.equal, shards, saved)):
        raise BenchError("ckptd did not restore the weights that it had saved")


def _rank(root: Path, model_name: str, rounds: int) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # DCP: one per tensor
    dist.init_process_group("gloo")
    state = _trained_state(model_name)
    gc.collect()
    gc.freeze()  # a full collection would pass for a stall
    with ckptd.Checkpointer(root / "ckptd", keep_last=1) as ckpt:
        stalls = _take_turns(ckpt, state, root, rounds)
        raw_bytes = ckpt.prepare(state).state_bytes
        _check_restore(ckpt, state)
    if dist.get_rank() == 0:
        (root / "result.json").write_text(json.dumps({"stalls": stalls, "raw_bytes": raw_bytes}))
    dist.destroy_process_group()


def measure(root: Path, model_name: str, rounds: int) -> Scenario:
    samples, raw_bytes = measure_stalls(__name__, RANKS, root, [model_name, str(rounds)], {})
    name = f"FSDP2 stall / {THEIRS}"
    return Scenario(
        f"{model_name} with AdamW under FSDP2, on {RANKS} CPU ranks of "
        f"{raw_bytes / 1e9:.2f} GB each.\nA stall is the slower rank's.",
        samples,
        [ratio_target(name, samples["ckptd"], samples[THEIRS], "stall_s", 1, strict=True)],
    )


if __name__ == "__main__":
    _rank(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))

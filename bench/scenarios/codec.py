"""ckptd's codec beside ZipNN's, by size and by CPU time.

ZipNN only codes, in memory, on one thread. ckptd's figures are those of a whole write by the daemon
and a whole restore, so they also hold its hashing and its I/O.
"""

import os
import shutil
import time
from argparse import Namespace
from pathlib import Path

import torch

import ckptd

from bench.contenders import optional, registry
from bench.harness import system, workload
from bench.harness.results import Samples, Scenario, record
from bench.harness.worker import BenchError
from bench.harness.workload import State
from bench.scenarios import states

SMALLEST_ELEMENTS = 2  # leaves out AdamW's step counters


def _with_ckptd(run: Path, state: State, restored: State) -> tuple[int, float, float]:
    with ckptd.Checkpointer(run) as checkpointer:
        daemon = [checkpointer.stats.daemon_pid]
        system.wait_until_idle(daemon)
        before_s = system.cpu_seconds(daemon)
        checkpointer.save(0, state).wait()
        encode_s = system.cpu_seconds(daemon) - before_s
    system.read_into_cache(run)
    system.wait_until_idle([os.getpid()])
    with ckptd.Checkpointer(run) as checkpointer:
        start = time.process_time()
        checkpointer.restore(restored)
        decode_s = time.process_time() - start
    if not all(workload.same_bits(state[name], restored[name]) for name in state):
        raise BenchError("ckptd restored the state wrongly")
    stored_bytes = ckptd.checkpoints(run)[0].stored_bytes
    shutil.rmtree(run)
    return stored_bytes, encode_s, decode_s


def _with_zipnn(state: State) -> tuple[int, float, float]:
    zipnn = optional.import_peer("zipnn")
    stored_bytes, encode_s, decode_s = 0, 0.0, 0.0
    for name, tensor in state.items():
        coder = zipnn.ZipNN(input_format="torch", threads=1)
        source = tensor.clone()  # it reorders the bits in place
        start = time.process_time()
        packed = coder.compress(source)
        coded = time.process_time()
        unpacked = coder.decompress(packed)
        decode_s += time.process_time() - coded
        encode_s += coded - start
        stored_bytes += len(packed)
        if not workload.same_bits(tensor, unpacked):
            raise BenchError(f"zipnn decoded {name} wrongly")
    return stored_bytes, encode_s, decode_s


def _compare(root: Path, title: str, state: State, rounds: int, samples: Samples) -> None:
    raw_bytes = sum(tensor.nbytes for tensor in state.values())
    restored = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    for _ in range(rounds):
        for tensor in restored.values():
            tensor.zero_()
        found = {"ckptd": _with_ckptd(root / "run", state, restored)}
        if registry.why_absent("zipnn") is None:
            found["zipnn"] = _with_zipnn(state)
        for name, (stored_bytes, encode_s, decode_s) in found.items():
            figures = {"encode_cpu_s": encode_s, "decode_cpu_s": decode_s}
            record(samples, f"{name}, {title}", size_ratio=stored_bytes / raw_bytes, **figures)


def measure(root: Path, options: Namespace) -> Scenario:
    torch.set_num_threads(1)  # idle threads of its pool spin, and that is CPU time too
    trained = states.trained_state(options)
    state = {name: each for name, each in trained.items() if each.numel() >= SMALLEST_ELEMENTS}
    samples: Samples = {}
    _compare(root, "fp32 with AdamW", state, options.short_rounds, samples)
    _compare(root, "bf16 weights", workload.bf16_weights(state), options.short_rounds, samples)
    heading = (
        f"The codecs on {options.model}. ckptd's times include hashing and I/O; "
        "zipnn only codes, in memory."
    )
    return Scenario(heading, samples, [])

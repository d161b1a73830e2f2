"""The scenarios, and running them so that one that fails costs no other its results."""

import os
import sys
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from bench.adapters import stalls
from bench.contenders import registry
from bench.harness import system
from bench.harness.processes import forked, spawned
from bench.harness.results import Scenario, SkippedError
from bench.scenarios import (
    codec,
    frozen_base,
    fsdp,
    gpu,
    kept,
    loop,
    memory,
    restart,
    scaling,
    shapes,
    states,
    status,
    zero,
)

Measure = Callable[[Path, Namespace], Scenario]
PACKAGES = ("ckptd", "torch", "safetensors", "torch_checkpointing", "moonclip", "zipnn")


def _restore_memory(root: Path, options: Namespace) -> Scenario:
    checksums = spawned(memory.save, root, options.scale)
    return spawned(memory.restore, root, options.scale, checksums)


def _many_tensors(root: Path, options: Namespace) -> Scenario:
    return spawned(shapes.many_tensors, root, options.scale, options.rounds, options.restore_rounds)


def _channels_last(root: Path, options: Namespace) -> Scenario:
    return spawned(shapes.channels_last, root, options.scale, 3 * options.rounds)


def _codec(root: Path, options: Namespace) -> Scenario:
    states.trained_state(options)  # here, where it can use the fork server
    return forked(codec.measure, root, options)


def _adapter(name: str) -> Measure:
    return lambda root, given: stalls.measure(root, name, given.model, given.rounds)


SCENARIOS: dict[str, Measure] = {
    "training": states.training,
    "spare-core": lambda root, options: forked(loop.measure, root, options, True),
    "no-spare-core": lambda root, options: forked(loop.measure, root, options, False),
    "back-to-back": states.back_to_back,
    "bf16": states.bf16,
    "lora": states.lora,
    "frozen-base": lambda root, options: spawned(frozen_base.measure, root, options.scale),
    "tenth": states.tenth,
    "codec": _codec,
    "small-state": lambda root, _: spawned(shapes.small_state, root),
    "many-tensors": _many_tensors,
    "many-kept": lambda root, options: spawned(kept.measure, root, options.scale),
    "channels-last": _channels_last,
    "restore-memory": _restore_memory,
    "restart": lambda root, options: restart.measure(root, options.scale, options.restore_rounds),
    "fsdp2": lambda root, options: fsdp.measure(root, options.model, options.rounds),
    "zero3": lambda root, options: zero.measure(root, options.model, options.rounds),
    "many-ranks": lambda root, options: scaling.measure(root, options.scale, options.rounds),
    "status": lambda root, options: status.measure(root, options.scale),
    "stock-files": lambda root, options: stalls.stock_files(root, options.model, options.rounds),
    **{name: _adapter(name) for name in stalls.FRAMEWORKS},
    "gpu": lambda root, options: forked(gpu.measure, root, options),
}


@contextmanager
def workspace(parent: Path) -> Iterator[Path]:
    """A temporary folder and a private socket, whose daemon is ended afterwards."""
    with (
        tempfile.TemporaryDirectory(".run", dir=parent) as root,
        tempfile.TemporaryDirectory() as sockets,
    ):
        os.environ.update(CKPTD_SOCKET=f"{sockets}/ckptd.sock", CKPTD_AUTOSTART="1")
        try:
            yield Path(root)
        finally:
            system.end_daemon()


def _empty_report(options: Namespace) -> dict[str, Any]:
    machine = system.describe_machine(options.dir) | {"torch_threads": torch.get_num_threads()}
    if machine["filesystem"] in ("tmpfs", "ramfs"):
        print(f"warning: {options.dir} is in memory: nothing is durable or cold", file=sys.stderr)
    if "OMP_NUM_THREADS" in os.environ:
        print("warning: OMP_NUM_THREADS limits the peers' copies and the floor", file=sys.stderr)
    modules = {name: registry.CONTENDERS[name].module for name in options.contenders}
    if "codec" in options.scenarios:
        modules["zipnn"] = "zipnn"
    return {
        "machine": machine,
        "model": options.model,
        "versions": {name: each.version for name in PACKAGES for each in distributions(name=name)},
        "scenarios": {},
        "skipped": {name: why for name in modules if (why := registry.why_absent(modules[name]))},
        "failed": {},
    }


def run(options: Namespace) -> Iterator[dict[str, Any]]:
    """Gives the report so far after each scenario."""
    options.dir.mkdir(parents=True, exist_ok=True)
    report = _empty_report(options)
    options.contenders = [name for name in options.contenders if name not in report["skipped"]]
    for name in options.scenarios:
        print(f"[{name}]", file=sys.stderr)
        os.sync()
        start = time.monotonic()
        try:
            with workspace(options.dir) as root:
                report["scenarios"][name] = SCENARIOS[name](root, options).summary()
        except SkippedError as reason:
            report["skipped"][name] = str(reason)
        except Exception as error:
            traceback.print_exc()
            report["failed"][name] = f"{type(error).__name__}: {error}"
        print(f"[{name}] took {time.monotonic() - start:.0f} s", file=sys.stderr)
        yield report

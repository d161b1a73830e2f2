"""Each framework trains a model with AdamW, and saves after every step in each of several ways.

A framework's module has `train(way, model, batch, stopwatch)`. Each way gets a fresh process, so
that its first save finds nothing warm.
"""

import contextlib
import importlib
from pathlib import Path
from statistics import median
from unittest import mock

from bench.adapters.stopwatch import Stopwatch
from bench.harness import workload
from bench.harness.processes import forked
from bench.harness.results import Samples, Scenario, Target, ratio_target, target

FRAMEWORKS = ("accelerate", "transformers", "lightning", "dcp")
TOKENS = 32

STOCK = "stock"  # as the framework ships it
NO_TENSORS = "stock, writing no tensors"
STOCK_FORMAT = "ckptd, stock format"
OWN_FORMAT = "ckptd, own format"
NATIVE = "ckpt.save"
STOCK_CALLS = {"ckptd.torch_save": "torch.save", "ckptd.save_safetensors": "save_file"}


def _write_no_tensors(stack: contextlib.ExitStack) -> None:
    """What is then left of a stock save is the framework's work on other things."""

    def touch(_: object, path: str, **__: object) -> None:
        Path(path).touch()

    stack.enter_context(mock.patch("torch.serialization._save"))
    stack.enter_context(mock.patch("safetensors.torch.serialize_file", touch))


def _run(folder: Path, module: str, way: str, model_name: str, rounds: int) -> tuple[Samples, int]:
    """Also gives the size of the state."""
    model, tokens = workload.model_and_tokens(model_name)
    folder.mkdir()
    stopwatch = Stopwatch(folder, 1 + rounds)
    with contextlib.ExitStack() as stack:
        if way == NO_TENSORS:
            _write_no_tensors(stack)
        train = importlib.import_module(f".{module}", __package__).train
        train(STOCK if way == NO_TENSORS else way, model.train(), tokens[None, :TOKENS], stopwatch)
    return {way: stopwatch.figures}, 3 * sum(each.nbytes for each in model.parameters())


def _run_all(root: Path, ways: dict[str, str], model: str, rounds: int) -> tuple[Samples, int]:
    """`ways` gives each one's module."""
    samples: Samples = {}
    for number, (way, module) in enumerate(ways.items()):
        found, raw_bytes = forked(_run, root / str(number), module, way, model, rounds)
        samples |= found
    return samples, raw_bytes


def _stock_targets(
    title: str, samples: Samples, ours: str, theirs: str, raw_bytes: int
) -> list[Target]:
    def middle(way: str, figure: str) -> float:
        return median(samples[way][figure]) if way in samples else 0

    allowed_s = 1.3 * middle(NATIVE, "stall_s") + middle(NO_TENSORS, "stall_s")
    allowed = "(1.3 native + the framework's other work)" if NO_TENSORS in samples else "1.3 native"
    return [
        target(f"{title} stall / {allowed}", middle(ours, "stall_s") / allowed_s, 1),
        ratio_target(f"{title} durable / stock", samples[ours], samples[theirs], "durable_s", 1),
        target(
            f"{title} memory past the slots / raw", middle(ours, "peak_bytes") / raw_bytes, 0.05
        ),
    ]


def _first_target(title: str, figures: dict[str, list[float]]) -> Target:
    ratio = figures["first_stall_s"][0] / median(figures["stall_s"])
    return target(f"{title} first stall / steady", ratio, 1.5)


def stock_files(root: Path, model: str, rounds: int) -> Scenario:
    ways = [NATIVE, *(way for pair in STOCK_CALLS.items() for way in pair)]
    samples, raw_bytes = _run_all(root, dict.fromkeys(ways, "plain"), model, rounds)
    targets = [
        each
        for ours, theirs in STOCK_CALLS.items()
        for each in _stock_targets(ours, samples, ours, theirs, raw_bytes)
    ]
    return Scenario(f"{model} with AdamW, in a plain loop.", samples, targets)


def measure(root: Path, framework: str, model: str, rounds: int) -> Scenario:
    ways = dict.fromkeys((OWN_FORMAT, STOCK), framework)
    if framework != "dcp":
        ways |= {NO_TENSORS: framework, STOCK_FORMAT: framework, NATIVE: "plain"}
    samples, raw_bytes = _run_all(root, ways, model, rounds)
    own, stock = samples[OWN_FORMAT], samples[STOCK]
    targets = [
        ratio_target(f"{framework} stall / stock", own, stock, "stall_s", 0.333),
        _first_target(framework, own),
    ]
    if STOCK_FORMAT in samples:
        title = f"{framework}, stock format:"
        targets += _stock_targets(title, samples, STOCK_FORMAT, STOCK, raw_bytes)
        targets.append(_first_target(title, samples[STOCK_FORMAT]))
    return Scenario(f"{model} with AdamW under {framework}.", samples, targets)

"""The command line."""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from . import report, scenarios, system, workload
from .contenders import CONTENDERS
from .worker import BenchError, Worker

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ckptd" / "bench"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def contender_names(text: str) -> list[str]:
    names = list(dict.fromkeys(text.split(",")))
    if unknown := [name for name in names if name not in CONTENDERS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(CONTENDERS)}")
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./run bench",
        description="Saves and restores a model with its AdamW state, by ckptd and by its peers.",
        epilog="The defaults need about 14 GB of memory and 12 GB of disk. The trained state is "
        f"kept in {CACHE}.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--model",
        default="openai-community/gpt2",
        help=f"a causal language model, or '{workload.TINY_MODEL}' for one that needs no download",
    )
    add("--steps", type=positive, default=20, help="training steps that make the state")
    add("--rounds", type=positive, default=5, help="saves by each contender, after its first")
    add("--restore-rounds", type=positive, default=3, help="cold and warm restores by each")
    add("--contenders", type=contender_names, default=",".join(CONTENDERS), help="which to run")
    add("--dir", type=Path, default=CACHE, help="write in a temporary folder inside this one")
    add("--json", action="store_true", help="print JSON, with every sample")
    return parser.parse_args()


def trained_state(model: str, steps: int) -> Path:
    path = workload.cached_state_path(CACHE, model, steps)
    if not path.exists():
        print(f"training {model} for {steps} steps, once; kept in {path}", file=sys.stderr)
        # In another process, so that its memory is given back.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(workload.train, model, steps, path).result()
    return path


def measure(options: argparse.Namespace, live: workload.LiveState) -> scenarios.Samples:
    samples: scenarios.Samples = {}
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(".run", dir=options.dir)))
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(CKPTD_SOCKET=str(sockets / "ckptd.sock"), CKPTD_AUTOSTART="1")
        workers = []
        for name in options.contenders:
            workers.append(Worker(name, root / name, live.layout))
            stack.callback(workers[-1].close)
        scenarios.measure_saves(workers, live, options.rounds, samples)
        scenarios.measure_restores(workers, live, options.rounds, options.restore_rounds, samples)
    return samples


def run(options: argparse.Namespace) -> dict[str, Any]:
    options.dir.mkdir(parents=True, exist_ok=True)
    machine = system.describe_machine(options.dir)
    if machine["filesystem"] in ("tmpfs", "ramfs"):
        print(f"warning: {options.dir} is in memory: nothing is durable or cold", file=sys.stderr)
    live = workload.LiveState(trained_state(options.model, options.steps))
    samples = measure(options, live)
    return {
        "state": {
            "model": options.model,
            "steps": options.steps,
            "tensors": len(live.layout.tensors),
            "raw_bytes": live.raw_bytes,
        },
        "machine": machine,
        "versions": {
            name: found.version
            for name in ("ckptd", "torch", "safetensors")
            for found in distributions(name=name)
        },
        "results": report.summarise(samples),
        "targets": report.targets(samples, live.raw_bytes),
    }


def main() -> None:
    options = parse_arguments()
    try:
        results = run(options)
    except (BenchError, OSError) as error:
        sys.exit(f"bench: {error}")
    print(json.dumps(results, indent=2) if options.json else report.render(results))


if __name__ == "__main__":
    main()

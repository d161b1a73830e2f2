"""The command line."""

import argparse
import json
import signal
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from bench.contenders.registry import CONTENDERS
from bench.harness import workload
from bench.harness.worker import BenchError
from bench.output import chart, report
from bench.scenarios import catalog
from bench.scenarios.catalog import SCENARIOS
from bench.scenarios.states import CACHE

DESCRIPTION = f"""\
Compares ckptd with its peers. The scenarios are:

  training        save and restore a model with its AdamW state, beside an idle trainer
  spare-core      training time lost per checkpoint, in a real loop on one core
  no-spare-core   the same, while training uses every core
  back-to-back    saves with no training between them
  bf16, lora      bf16 weights; a whole model of which only a LoRA adapter changes
  tenth           a tenth of the state, to show growth
  codec           size and CPU time, beside zipnn
  small-state, many-tensors
                  a 1 MB state; 10,000 and 100,000 small tensors
  channels-last   the stall of a channels_last state, beside a contiguous one
  restore-memory  the memory that restoring 1.5 GB takes
  restart         a killed trainer's successor restores from the daemon's memory
  fsdp2, zero3    the stall on two ranks
  many-ranks      the commit of 1,024 simulated ranks' parts
  status          the daemon's answers under load
  accelerate, transformers, lightning, dcp
                  each framework's adapter against its stock save
  gpu             the loop, staging and restore with the model on a GPU

The defaults need about 20 GB of memory and 25 GB of disk. Trained states are kept in
{CACHE}."""


class HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    pass


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError("must be above 0 and at most 1")
    return float(text)


def names_among(known: Collection[str], text: str) -> list[str]:
    names = list(dict.fromkeys(text.split(",")))
    if unknown := [name for name in names if name not in known]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./run bench", description=DESCRIPTION, formatter_class=HelpFormatter
    )
    add = parser.add_argument
    add(
        "--scenarios",
        type=partial(names_among, SCENARIOS),
        help="which to run, with commas; if None, all for the device",
    )
    add("--device", choices=("cpu", "cuda"), default="cpu", help="cuda runs the gpu scenario")
    add(
        "--contenders",
        type=partial(names_among, CONTENDERS),
        default=",".join(CONTENDERS),
        help="which to compare",
    )
    add(
        "--model",
        default="openai-community/gpt2",
        help=f"a causal language model, or '{workload.TINY_MODEL}' for one that needs no download",
    )
    add("--steps", type=positive, default=20, help="training steps that make the state")
    add("--rounds", type=positive, default=5, help="saves by each contender, after its first")
    add("--restore-rounds", type=positive, default=3, help="cold and warm restores by each")
    add("--loop-rounds", type=positive, default=5, help="in the final of each loop scenario")
    add("--short-rounds", type=positive, default=2, help="for bf16, lora, tenth, codec and gpu")
    add("--burst-rounds", type=positive, default=1, help="bursts in back-to-back")
    add("--scale", type=fraction, default=1.0, help="shrinks the scenarios that have no model")
    add("--dir", type=Path, default=CACHE, help="write in a temporary folder inside this one")
    add("--json", action="store_true", help="print JSON, with every sample, in place of tables")
    add("--output", type=Path, metavar="FILE", help="also keep that JSON, after each scenario")
    add("--load", type=Path, nargs="+", metavar="FILE", help="run nothing, and show such files")
    add("--chart", type=Path, metavar="FILE", help="draw the results as SVG")
    options = parser.parse_args()
    for_device = [name for name in SCENARIOS if (name == "gpu") == (options.device == "cuda")]
    if options.device == "cuda" and options.scenarios not in (None, for_device):
        parser.error("--device cuda runs only the gpu scenario")
    options.scenarios = options.scenarios or for_device
    return options


def load(paths: list[Path]) -> dict[str, Any]:
    """Of a scenario that several files have, the last one's results count."""
    merged: dict[str, Any] = {"versions": {}, "scenarios": {}, "skipped": {}, "failed": {}}
    for path in paths:
        try:
            found = json.loads(path.read_text())
            for key in ("machine", "model"):
                if merged.setdefault(key, found[key]) != found[key]:
                    raise BenchError(f"{path} is of another {key} than {paths[0]}")
            for key in ("versions", "scenarios", "skipped", "failed"):
                merged[key] |= found[key]
        except (ValueError, KeyError, TypeError) as error:
            raise BenchError(f"{path} holds no results of this benchmark: {error!r}") from error
        for name in found["scenarios"]:
            merged["failed"].pop(name, None)
            merged["skipped"].pop(name, None)
    return merged


def results_for(options: argparse.Namespace) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for results in [load(options.load)] if options.load else catalog.run(options):
        if options.output:
            options.output.write_text(json.dumps(results, indent=2))
    return results


def main() -> None:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so as to clean up
    try:
        for path in filter(None, (options.output, options.chart)):
            if not path.parent.is_dir():
                raise BenchError(f"cannot write {path}: there is no folder {path.parent}")
        results = results_for(options)
        print(json.dumps(results, indent=2) if options.json else report.render(results))
        if options.chart:
            options.chart.write_text(chart.draw(results))
    except (BenchError, OSError) as error:
        sys.exit(f"bench: {error}")
    sys.exit(1 if results["failed"] else 0)


if __name__ == "__main__":
    main()

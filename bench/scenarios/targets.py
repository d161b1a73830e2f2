"""What ckptd must reach beside its peers. A target is left out if its other side did not run."""

import math
from statistics import median

from bench.contenders.registry import PEERS
from bench.harness.results import MIB, Samples, Target, median_error, ratio_target, target


def best_peer(samples: Samples, figure: str) -> str | None:
    names = [name for name in PEERS if figure in samples.get(name, {})]
    return min(names, key=lambda name: median(samples[name][figure]), default=None)


def against(
    samples: Samples,
    title: str,
    figure: str,
    limit: float,
    *,
    ours: str = "ckptd",
    theirs: str | None = None,
    strict: bool = False,
) -> list[Target]:
    """The ratio of two medians. The other side is by default the best peer at that figure."""
    theirs = theirs or best_peer(samples, figure)
    if theirs is None or not all(figure in samples.get(name, {}) for name in (ours, theirs)):
        return []
    name = f"{title} / {theirs}"
    return [ratio_target(name, samples[ours], samples[theirs], figure, limit, strict=strict)]


def size(samples: Samples, title: str, raw_bytes: int, limit: float) -> list[Target]:
    if "ckptd" not in samples:
        return []
    return [target(f"{title} / raw", median(samples["ckptd"]["stored_bytes"]) / raw_bytes, limit)]


def training(samples: Samples, raw_bytes: int) -> list[Target]:
    if "ckptd" not in samples:
        return []
    ours = samples["ckptd"]
    found = against(samples, "steady stall", "stall_s", 1.1, theirs="copy-floor")
    if "copy-floor" in samples:
        first = ours["first_stall_s"][0] / median(samples["copy-floor"]["stall_s"])
        found.append(target("first stall after prepare / copy-floor", first, 1.5))
    return [
        *found,
        *against(samples, "durable", "durable_s", 1),
        *against(samples, "durable", "durable_s", 1.15, theirs="write-floor"),
        *against(samples, "cold restore", "cold_restore_s", 1),
        *against(samples, "warm restore", "restore_s", 1.5),
        *size(samples, "size of fp32 with AdamW", raw_bytes, 0.84),
        target("daemon's own MiB", ours["daemon_peak_bytes"][0] / MIB, 256, strict=True),
    ]


def lora(samples: Samples, trained_bytes: int, base_bytes: int) -> list[Target]:
    if "ckptd" not in samples:
        return []
    share = max(samples["ckptd"]["new_bytes"]) / (trained_bytes + 0.02 * base_bytes)
    return [target("LoRA's new bytes / (trained state + 2% of the base)", share, 1)]


def _time_lost(samples: Samples, title: str, ours: str, limit: float, strict: bool) -> list[Target]:
    """It is marked as noisy where the two sides lie within two standard errors of the limit."""
    found = against(samples, title, "lost_s", limit, ours=ours, strict=strict)
    if found and (peer := best_peer(samples, "lost_s")):
        mine, theirs = samples[ours]["lost_s"], samples[peer]["lost_s"]
        error = math.hypot(median_error(mine), limit * median_error(theirs))
        margin = abs(median(mine) - limit * median(theirs))
        found[0]["noisy"] = found[0]["value"] is None or margin <= 2 * error
    return found


def spare_core(samples: Samples) -> list[Target]:
    return [
        *against(samples, "stall with overlap", "stall_s", 0.1, ours="ckptd-overlap"),
        *_time_lost(samples, "time lost, spare core, overlap", "ckptd-overlap", 0.25, False),
    ]


def no_spare_core(samples: Samples) -> list[Target]:
    return _time_lost(samples, "time lost, no spare core", "ckptd", 1, True)

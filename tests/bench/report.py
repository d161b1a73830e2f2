"""From samples to medians, targets and tables."""

from statistics import median
from typing import Any

from .contenders import CONTENDERS
from .scenarios import Samples

MIB = 1 << 20

TABLES = (
    {
        "first_stall_s": "first stall",
        "steady_stall_s": "steady stall",
        "durable_s": "durable",
        "stored_bytes": "size",
    },
    {"cold_restore_s": "cold restore", "warm_restore_s": "warm restore"},
    {
        "trainer_cpu_s": "trainer CPU",
        "daemon_cpu_s": "daemon CPU",
        "trainer_extra_bytes": "trainer's extra",
        "daemon_peak_bytes": "daemon's own",
    },
)

LEGEND = """\
Times are seconds per save or restore: the median (lowest-highest). The first stall is one sample.
Memory is the peak while saving. The trainer's extra includes slots and staging buffers; the
daemon's own does not. For dcp-tuned, the daemon is its writer process."""


def summarise(samples: Samples) -> dict[str, Any]:
    return {
        name: {
            figure: {"median": median(each), "min": min(each), "max": max(each), "samples": each}
            for figure, each in samples[name].items()
        }
        for name in CONTENDERS
        if name in samples
    }


def _target(name: str, value: float, limit: float, *, strict: bool = False) -> dict[str, Any]:
    met = value < limit if strict else value <= limit
    return {"name": name, "value": value, "limit": limit, "strict": strict, "met": met}


def targets(samples: Samples, raw_bytes: int) -> list[dict[str, Any]]:
    """What ckptd must reach. A target is left out if what it compares with did not run."""
    if "ckptd" not in samples:
        return []
    ours = {figure: median(each) for figure, each in samples["ckptd"].items()}
    peers = [name for name in samples if name != "ckptd" and not CONTENDERS[name].is_floor]

    def against_best(names: list[str], figure: str, title: str) -> tuple[str, float]:
        best, name = min((median(samples[name][figure]), name) for name in names)
        return f"{title} / {name}", ours[figure] / best

    found = []
    if "copy-floor" in samples:
        found.append(_target(*against_best(["copy-floor"], "steady_stall_s", "steady stall"), 1.25))
    if peers:
        stall = against_best(peers, "steady_stall_s", "steady stall")
        found.append(_target(*stall, 1, strict=True))
        found.append(_target(*against_best(peers, "durable_s", "durable"), 1.25))
    found.append(_target("stored size / raw", ours["stored_bytes"] / raw_bytes, 0.85))
    found.append(_target("daemon's own MiB", ours["daemon_peak_bytes"] / MIB, 256, strict=True))
    return found


def _cell(figure: str, summary: dict[str, Any] | None, raw_bytes: int) -> str:
    if summary is None:
        return "-"
    middle = summary["median"]
    if figure == "stored_bytes":
        return f"{middle / MIB:.0f} MiB ({middle / raw_bytes:.3f})"
    if figure.endswith("_bytes"):
        return f"{middle / MIB:.0f} MiB"
    digits = 2 if figure.endswith("_cpu_s") else 3
    spread = f" ({summary['min']:.{digits}f}-{summary['max']:.{digits}f})"
    return f"{middle:.{digits}f}{spread if len(summary['samples']) > 1 else ''}"


def _align(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _table(report: dict[str, Any], titles: dict[str, str]) -> str:
    raw_bytes = report["state"]["raw_bytes"]
    rows = [
        [name, *(_cell(figure, figures.get(figure), raw_bytes) for figure in titles)]
        for name, figures in report["results"].items()
        if figures.keys() & titles.keys()
    ]
    return _align([["", *titles.values()], *rows]) if rows else ""


def _target_table(found: list[dict[str, Any]]) -> str:
    rows = [
        [
            target["name"],
            f"{target['value']:.3f}",
            f"{'under' if target['strict'] else 'at most'} {target['limit']}",
            "met" if target["met"] else "MISSED",
        ]
        for target in found
    ]
    return _align([["ckptd's targets", "", "", ""], *rows]) if rows else ""


def render(report: dict[str, Any]) -> str:
    state, machine = report["state"], report["machine"]
    heading = (
        f"{state['model']} with AdamW after {state['steps']} steps: "
        f"{state['raw_bytes'] / MIB:.0f} MiB in {state['tensors']} tensors\n"
        f"{machine['cpus']} CPUs of {machine['cpu']}, {machine['filesystem']}, "
        + ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    )
    tables = [_table(report, titles) for titles in TABLES]
    return "\n\n".join(filter(None, [heading, *tables, LEGEND, _target_table(report["targets"])]))

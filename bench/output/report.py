"""From results to tables."""

from typing import Any

from bench.harness.results import MIB, Target, median_error

# A scenario gets a table for each group of which it has a figure.
TABLES = (
    {
        "prepare_s": "prepare",
        "first_stall_s": "first stall",
        "lost_s": "time lost",
        "stall_s": "steady stall",
        "staging_s": "staging",
        "durable_s": "durable",
        "period_s": "period",
        "commit_s": "commit",
        "plan_s": "restore planning",
        "status_s": "status",
        "ls_s": "ls",
        "pruned_s": "durable and pruned",
    },
    {"step_s": "step without a save", "turn_steps": "steps in a turn"},
    {
        "open_s": "opening",
        "cold_restore_s": "cold restore",
        "restore_s": "warm restore",
        "stored_bytes": "size",
        "new_bytes": "new bytes",
        "base_copies": "copies of the base",
    },
    {
        "size_ratio": "size / raw",
        "encode_cpu_s": "encoding CPU",
        "decode_cpu_s": "decoding CPU",
        "trainer_cpu_s": "trainer CPU",
        "daemon_cpu_s": "daemon CPU",
        "trainer_extra_bytes": "trainer's extra",
        "daemon_peak_bytes": "daemon's own",
        "slot_bytes": "slots",
        "peak_bytes": "peak",
    },
)
GROWTH = {"stall_s": "steady stall", "durable_s": "durable", "restore_s": "warm restore"}

LEGEND = """\
Times are milliseconds: the median (lowest-highest). Time lost has the median's standard error and
the number of turns. New bytes are those in files that the save created, by inode. Memory is the
peak while saving: the trainer's extra includes slots and staging buffers, and the daemon's own does
not. A peer's writer process stands in the daemon's columns. torch.save, safetensors and
torch-checkpointing do not sync; the benchmark does it for them, outside their stall."""


def milliseconds(seconds: float) -> str:
    value = 1000 * seconds
    return f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def _cell(figure: str, summary: dict[str, Any] | None, raw_bytes: int) -> str:
    if summary is None:
        return "-"
    middle, samples = summary["median"], summary["samples"]
    if figure in ("stored_bytes", "new_bytes"):
        return f"{middle / MIB:.1f} MiB ({middle / raw_bytes:.3f})"
    if figure.endswith("_bytes"):
        return f"{middle / MIB:.0f} MiB"
    if not figure.endswith("_s"):
        return f"{middle:.3g}"
    if len(samples) == 1:
        return milliseconds(middle)
    lowest, highest = milliseconds(summary["min"]), milliseconds(summary["max"])
    if figure == "lost_s":
        error = milliseconds(median_error(samples))
        return f"{milliseconds(middle)} +-{error} ({lowest} to {highest}, n={len(samples)})"
    return f"{milliseconds(middle)} ({lowest}-{highest})"


def _align(titles: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in [titles, *rows])


def _table(scenario: dict[str, Any], titles: dict[str, str]) -> str:
    results = scenario["results"]
    shown = [key for key in titles if any(key in figures for figures in results.values())]
    rows = [
        [name, *(_cell(figure, figures.get(figure), scenario["raw_bytes"]) for figure in shown)]
        for name, figures in results.items()
        if figures.keys() & shown
    ]
    return _align(["", *(titles[figure] for figure in shown)], rows)


def _scenario(name: str, scenario: dict[str, Any]) -> str:
    tables = "\n\n".join(filter(None, (_table(scenario, titles) for titles in TABLES)))
    return f"[{name}] {scenario['heading']}\n{tables}"


def _growth(scenarios: dict[str, Any]) -> str:
    if not {"training", "tenth"} <= scenarios.keys():
        return ""
    whole, tenth = scenarios["training"]["results"], scenarios["tenth"]["results"]

    def factor(name: str, figure: str) -> str:
        if figure not in whole[name]:
            return "-"
        return f"x{whole[name][figure]['median'] / tenth[name][figure]['median']:.1f}"

    rows = [[name, *(factor(name, figure) for figure in GROWTH)] for name in whole if name in tenth]
    return _align(["from a tenth to the whole", *GROWTH.values()], rows)


def _target_row(target: Target) -> list[str]:
    return [
        target["name"],
        "-" if target["value"] is None else f"{target['value']:.3f}",
        f"{'under' if target['strict'] else 'at most'} {target['limit']}",
        ("met" if target["met"] else "MISSED") + (", within the noise" * target.get("noisy", 0)),
    ]


def describe_machine(report: dict[str, Any]) -> str:
    machine = report["machine"]
    return f"{machine['cpus']} CPUs of {machine['cpu']}, {machine['filesystem']}"


def render(report: dict[str, Any]) -> str:
    scenarios = report["scenarios"]
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    found = [_target_row(each) for scenario in scenarios.values() for each in scenario["targets"]]
    parts = [
        f"{describe_machine(report)}, {report['machine']['torch_threads']} torch threads",
        versions,
        *(_scenario(name, scenario) for name, scenario in scenarios.items()),
        _growth(scenarios),
        LEGEND if scenarios else "",
        _align(["ckptd's targets", "", "", ""], found),
        "\n".join(f"skipped {name}: {why}" for name, why in report["skipped"].items()),
        "\n".join(f"FAILED {name}: {why}" for name, why in report["failed"].items()),
    ]
    return "\n\n".join(filter(None, parts))

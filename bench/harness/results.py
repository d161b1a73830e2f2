"""What a scenario hands back: samples, and targets that are met or missed."""

import math
from dataclasses import dataclass
from statistics import median
from typing import Any

MIB = 1 << 20

# Contender, then figure, then its samples.
Samples = dict[str, dict[str, list[float]]]
Target = dict[str, Any]


class SkippedError(Exception):
    """The machine lacks what a scenario needs."""


@dataclass(frozen=True)
class Scenario:
    heading: str
    samples: Samples
    targets: list[Target]
    raw_bytes: int = 0  # of the state, where sizes are given as a share of it

    def summary(self) -> dict[str, Any]:
        results = {
            name: {
                figure: {
                    "median": median(each),
                    "min": min(each),
                    "max": max(each),
                    "samples": each,
                }
                for figure, each in figures.items()
            }
            for name, figures in self.samples.items()
        }
        facts = {"heading": self.heading, "raw_bytes": self.raw_bytes}
        return {**facts, "results": results, "targets": self.targets}


def record(samples: Samples, name: str, **figures: float) -> None:
    for figure, value in figures.items():
        samples.setdefault(name, {}).setdefault(figure, []).append(value)


def median_error(values: list[float]) -> float:
    """The standard error of the median, from the median absolute deviation."""
    if len(values) < 3:
        return max(values) - min(values)
    middle = median(values)
    deviation = 1.4826 * median(abs(value - middle) for value in values)
    return 1.2533 * deviation / math.sqrt(len(values))


def target(name: str, value: float | None, limit: float, *, strict: bool = False) -> Target:
    """A value of None could not be worked out, and is not met."""
    met = value is not None and (value < limit if strict else value <= limit)
    return {"name": name, "value": value, "limit": limit, "strict": strict, "met": met}


def ratio_target(
    name: str,
    ours: dict[str, list[float]],
    theirs: dict[str, list[float]],
    figure: str,
    limit: float,
    *,
    strict: bool = False,
) -> Target:
    base = median(theirs[figure])
    return target(name, median(ours[figure]) / base if base > 0 else None, limit, strict=strict)

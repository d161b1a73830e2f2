"""The README's chart, as SVG. Every axis is linear and starts at zero."""

from dataclasses import dataclass
from typing import Any
from xml.sax.saxutils import escape

from bench.contenders.registry import CONTENDERS
from bench.harness.results import MIB
from bench.harness.worker import BenchError
from bench.output.report import describe_machine

WIDTH, MARGIN, LABELS, VALUES = 900, 20, 132, 56
ROW, BAR, PANEL_HEAD, HEAD, FOOT = 21, 13, 54, 58, 46
COLUMNS = 3
INK, FAINT, OURS, THEIRS = "#1f2328", "#59636e", "#0969da", "#afb8c1"
NAMES = {"ckptd-overlap": "ckptd, overlap", "dcp": "DCP", "dcp-tuned": "DCP, tuned"}


@dataclass(frozen=True)
class Panel:
    title: str
    detail: str
    scenario: str
    figure: str

    def label(self, value: float) -> str:
        if self.figure.endswith("_bytes"):
            return f"{value / MIB:,.0f}"
        return f"{round(1000 * value):,}"


PANELS = (
    Panel("Training time lost", "ms a save, with a spare core", "spare-core", "lost_s"),
    Panel("Training time lost", "ms a save, with no spare core", "no-spare-core", "lost_s"),
    Panel("Time to durable", "ms", "training", "durable_s"),
    Panel("Cold restore", "ms", "training", "cold_restore_s"),
    Panel("Warm restore", "ms", "training", "restore_s"),
    Panel("Written to disk", "MiB a save, while training", "spare-core", "new_bytes"),
)

Rows = dict[str, dict[str, Any]]


def _text(x: float, y: float, words: str, colour: str = INK, extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="{colour}" {extra}>{escape(words)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{FAINT}"/>'


def _weight(name: str) -> str:
    return 'font-weight="bold"' if name.startswith("ckptd") else ""


def _rows_of(report: dict[str, Any], panel: Panel) -> Rows:
    results = report["scenarios"].get(panel.scenario, {}).get("results", {})
    return {
        name: results[name][panel.figure]
        for name, kind in CONTENDERS.items()
        if not kind.is_floor and panel.figure in results.get(name, {})
    }


def _panel(panel: Panel, rows: Rows, names: list[str], x: float, y: float, width: float) -> str:
    """A loss that noise has made negative gets no bar, and keeps its number."""
    scale = (width - VALUES) / max(1e-9, *(row["max"] for row in rows.values()))
    top = y + PANEL_HEAD - 12
    parts = [
        _text(x, y + 16, panel.title, extra='font-size="14" font-weight="bold"'),
        _text(x, y + 33, panel.detail, FAINT),
    ]
    for place, name in enumerate(names):
        middle = top + ROW * (place + 0.5)
        if (row := rows.get(name)) is None:
            parts.append(_text(x + 5, middle + 4, "not measured", FAINT))
            continue
        low, bar, high = (scale * max(0, row[key]) for key in ("min", "median", "max"))
        parts += [
            f'<rect x="{x:.1f}" y="{middle - BAR / 2:.1f}" width="{bar:.1f}" height="{BAR}" '
            f'fill="{OURS if _weight(name) else THEIRS}"/>',
            _line(x + low, middle, x + high, middle),
            _text(x + high + 5, middle + 4, panel.label(row["median"]), extra=_weight(name)),
        ]
    return "\n".join([*parts, _line(x, top, x, top + ROW * len(names))])


def _band(panels: list[tuple[Panel, Rows]], y: float) -> tuple[list[str], float]:
    """Panels side by side, which share the names of their rows. Also gives where it ends."""
    names = [name for name in CONTENDERS if any(name in rows for _, rows in panels)]
    width = (WIDTH - 2 * MARGIN - LABELS) / COLUMNS
    parts = [
        _text(MARGIN, y + PANEL_HEAD + ROW * place + 2, NAMES.get(name, name), extra=_weight(name))
        for place, name in enumerate(names)
    ]
    for place, (panel, rows) in enumerate(panels):
        parts.append(_panel(panel, rows, names, MARGIN + LABELS + place * width, y, width))
    return parts, y + PANEL_HEAD + ROW * len(names)


def draw(report: dict[str, Any]) -> str:
    """It brings its own background, so that it reads the same on a light and a dark page."""
    panels = [(panel, rows) for panel in PANELS if (rows := _rows_of(report, panel))]
    if not panels:
        raise BenchError("the chart needs results of training, spare-core or no-spare-core")
    title = f"Checkpointing {report['model']} with AdamW. Shorter is better."
    parts = [
        _text(MARGIN, 30, title, extra='font-size="17" font-weight="bold"'),
        _text(MARGIN, 49, f"{describe_machine(report)}, no GPU. All are synced to disk.", FAINT),
    ]
    y: float = HEAD
    for first in range(0, len(panels), COLUMNS):
        band, y = _band(panels[first : first + COLUMNS], y)
        parts += band
    note = "Bars and numbers are medians, from zero. Lines run from the lowest to the highest."
    parts.append(_text(MARGIN, y + 12, note, FAINT))
    control = report["scenarios"].get("spare-core", {}).get("results", {}).get("no save")
    if control:
        low, high = (round(1000 * control["lost_s"][key]) for key in ("min", "max"))
        noise = f"Noise: with a spare core and no save, the time lost was {low} to {high} ms."
        parts.append(_text(MARGIN, y + 29, noise, FAINT))
    height = y + FOOT
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height:.0f}" '
            f'viewBox="0 0 {WIDTH} {height:.0f}" role="img" font-size="12" '
            'font-family="Helvetica, Arial, sans-serif">',
            f"<title>{escape(title)}</title>",
            f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1:.0f}" rx="8" '
            'fill="#ffffff" stroke="#d1d9e0"/>',
            *parts,
            "</svg>\n",
        ]
    )

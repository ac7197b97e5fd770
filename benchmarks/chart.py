"""The README's chart: one panel of bars for each of a few rates."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median

from benchmarks.contenders import CONTENDERS, OURS, PLAIN
from benchmarks.table import Table
from harness.drawing import FAINT, INK, drawing

#: By measure: the panel's title, and the column that it shows.
PANELS = {
    "jobs": ("Jobs per second,\nresults ignored", "jobs/s"),
    "results": ("Jobs per second,\nresults stored", "jobs/s"),
    "duplicates": ("Duplicate calls\nper second", "calls/s"),
}
_ACCENT = "#2f81f7"


def draw(tables: Mapping[str, Table], path: Path) -> None:
    names = [name for name in CONTENDERS if any(name in tables[each].rows for each in PANELS)]
    with drawing(path, 2.3, layout="constrained") as figure:
        panels = figure.subplots(1, len(PANELS), sharey=True)
        for axes, (measure, (title, column)) in zip(panels, PANELS.items(), strict=True):
            axes.set_title(title, loc="left", fontsize=10, fontweight="bold", color=INK)
            _bars(axes, names, tables[measure], column)
        labels = ["plain Celery" if name == PLAIN else name for name in names]
        panels[0].set_yticks(range(len(names)), labels)
        panels[0].set_ylim(len(names) - 0.5, -0.5)
        for name, label in zip(names, panels[0].get_yticklabels(), strict=True):
            label.set_color(_ACCENT if name == OURS else INK)


def _bars(axes, names: list[str], table: Table, column: str) -> None:
    """Medians, each with a line from its lowest round to its highest."""
    widest = max(max(table.values(name, column)) for name in table.rows)
    for place, name in enumerate(names):
        if name not in table.rows:
            axes.text(0, place, "runs them all" if name == PLAIN else "", va="center")
            continue
        values = table.values(name, column)
        axes.barh(place, median(values), 0.66, color=_ACCENT if name == OURS else FAINT)
        axes.hlines(place, min(values), max(values), color=INK, linewidth=1.2)
        axes.text(max(values) + widest * 0.03, place, f"{median(values):,.0f}", va="center")
    axes.set(xlim=(0, widest * 1.4), xticks=[], frame_on=False)
    axes.tick_params(length=0)

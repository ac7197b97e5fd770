"""Draws the recorded runs: a row for each policy, under a line for each call."""

import math
from pathlib import Path

from examples.policies.record import CALLS, Bar
from harness.drawing import FAINT, INK, drawing

CAPTIONS = {
    '"join"': "the default: share the run",
    "min_interval=8": "and for 8 s from its start",
    '"rerun"': "run once more afterwards",
    '"latest"': "rerun with the newest call",
    '"restart"': "stop it, and start again",
    '"wait"': "run every call, in order",
}
_RUN, _STOPPED = "#1f6feb", "#bc4c00"


def draw(rows: dict[str, list[Bar]], path: Path) -> None:
    seconds = math.ceil(max(bar.end for bars in rows.values() for bar in bars))
    with drawing(path, 4) as figure:
        axes = figure.add_axes((0.245, 0.15, 0.735, 0.84), frame_on=False)
        axes.set(xlim=(-0.2, seconds), ylim=(len(rows) - 0.5, -1.3), yticks=[])
        axes.set_xticks(ticks := range(0, seconds + 1, 3), [f"{tick} s" for tick in ticks])
        axes.tick_params(colors=INK)
        margin = {"x": -0.32, "transform": axes.get_yaxis_transform(), "va": "center"}

        axes.text(y=-1, s="five calls of one job", **margin)
        for letter, second in CALLS.items():
            axes.text(second, -1, letter, ha="center", va="center", weight="bold")
            axes.vlines(second, -0.75, len(rows), FAINT, "dotted", linewidth=1, zorder=0)
        for place, (title, bars) in enumerate(rows.items()):
            axes.text(y=place - 0.17, s=title, weight="bold", **margin)
            axes.text(y=place + 0.19, s=CAPTIONS[title], size=9, **margin)
            for bar in bars:
                _draw_bar(axes, place, bar)

        legend = "A bar is a run. A +B: it had A's arguments, and B got its result.  ✕: stopped."
        figure.text(0.245, 0.025, legend, size=9)


def _draw_bar(axes, place: int, bar: Bar) -> None:
    colour, gap = _STOPPED if bar.was_stopped else _RUN, 0.06  # The gap parts runs that touch.
    axes.barh(place, bar.end - bar.start - gap, 0.58, left=bar.start, color=colour)
    label = " +".join([bar.letter, *bar.joined]) + "✕" * bar.was_stopped
    axes.text(bar.start + 0.1, place + 0.02, label, color="white", weight="bold", va="center")

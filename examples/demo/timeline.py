"""Draws measured moments and runs on one time axis."""

import math

from harness import Run

WIDTH = 60
MARGIN = 10


def draw(moments: dict[str, list[float]], runs: list[Run]) -> str:
    """One row of ``|`` for each kind of moment, then one bar for each run."""
    times = [time for row in moments.values() for time in row]
    start = min(times + [run.start for run in runs])
    seconds = math.ceil(max(times + [run.end for run in runs]) - start)

    def column(time: float) -> int:
        return round((time - start) / seconds * WIDTH)

    def row(label: str, text: str) -> str:
        return f"  {label:<{MARGIN}}{text}".rstrip()

    rows = []
    for label, marks in moments.items():
        columns = set(map(column, marks))
        rows.append(row(label, "".join("|" if c in columns else " " for c in range(WIDTH + 1))))
    for number, run in enumerate(runs, 1):
        bar = "#" * max(1, column(run.end) - column(run.start))
        rows.append(row(f"run {number}", " " * column(run.start) + bar))

    axis = ""
    for second in range(seconds + 1):
        axis = axis.ljust(column(start + second), ".") + f"{second}s"
    return "\n".join([*rows, row("", axis)])

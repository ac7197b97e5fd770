"""What the docs' pictures have in common."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# There is no background, so each colour must stand out from both white and near black.
INK, FAINT = "#767d86", "#9aa3ad"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.color": INK,
}


@contextlib.contextmanager
def drawing(path: Path, height: float, **options: Any) -> Iterator[Any]:
    """A matplotlib figure as wide as the README, which is saved when the block ends."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(8.4, height), **options)
        yield figure
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, transparent=True, metadata={"Date": None})

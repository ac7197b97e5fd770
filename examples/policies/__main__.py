"""Records the runs and draws them. It needs matplotlib, which ``make bench`` installs."""

import sys
from pathlib import Path

from examples.policies.picture import draw
from examples.policies.record import record
from harness.binaries import ROOT

if __name__ == "__main__":
    path = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs" / "policies.svg"
    draw(record(), path)
    print(f"Drew {path}")

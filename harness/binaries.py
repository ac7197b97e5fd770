"""Where the servers' programs are."""

import os
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def find_binary(*names: str) -> str | None:
    """The path of the first of ``names`` that is on PATH, in ``.tools/bin`` or in ``/usr/sbin``."""
    places = os.pathsep.join([*os.get_exec_path(), str(ROOT / ".tools" / "bin"), "/usr/sbin"])
    return next(filter(None, (shutil.which(name, path=places) for name in names)), None)

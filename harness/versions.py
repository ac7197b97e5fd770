"""Runs a process on the released package or on the working tree's."""

import functools
import os
import subprocess
from pathlib import Path
from typing import Any

from harness import reaper
from harness.binaries import ROOT

#: The release from which the working tree's users upgrade.
RELEASED_VERSION, RELEASED_COMMIT = "0.2.0", "7a2fb3a"
VERSIONS = ("released", "current")
_PACKAGE = "celery_singleton_lock"


@functools.cache
def package_of(version: str) -> Path:
    """The package's directory. The released one is taken from git history at first use."""
    if version == "current":
        return ROOT / _PACKAGE
    if version != "released":
        raise ValueError(f"the version must be one of {VERSIONS}, not {version!r}")
    command = ["git", "archive", RELEASED_COMMIT, _PACKAGE, "pyproject.toml"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        raise RuntimeError(
            f"the released commit {RELEASED_COMMIT} is needed, so use a clone with its whole "
            f"history (git fetch --unshallow). Git says: {archive.stderr.decode().strip()}"
        )
    directory = reaper.scratch_directory("released").resolve()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True)
    return directory / _PACKAGE


def running_on(version: str, env: dict[str, str] | None = None) -> dict[str, Any]:
    """The ``cwd`` and ``env`` with which a ``Process`` or a ``Worker`` imports that version.

    Python and Celery both look in the working directory first. The released version's has no other
    module than the package, so apps and this harness still come from the working tree.
    """
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {"cwd": package_of(version).parent, "env": {**(env or {}), "PYTHONPATH": path}}

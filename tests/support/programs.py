"""A caller in a process of its own, for libraries that change a process for good."""

import json
import os
import subprocess
import sys
from typing import Any

from harness.binaries import ROOT
from tests.support import TIMEOUT


def run_caller(celery_setup: Any, module: str, *arguments: str) -> Any:
    """Runs ``module`` with the test's settings, and returns the JSON that it prints."""
    process = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        cwd=ROOT,
        env=os.environ | celery_setup.launcher.environment(),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)

"""Several runs, a few at a time, each in a process of its own."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chaos import report
from harness.binaries import ROOT


def run_each(
    option: str, names: Sequence[str], arguments: Sequence[str], directory: Path, jobs: int
) -> Iterator[tuple[str, report.Summary | None]]:
    """Repeats this command with ``option`` set to each name. A run that broke has no summary."""

    def run(name: str) -> tuple[str, report.Summary | None]:
        own = directory / name
        own.mkdir(parents=True)
        command = [sys.executable, "-m", "chaos", *arguments, option, name, "--out", own]
        with (own / "report.txt").open("w") as output:
            subprocess.run(command, cwd=ROOT, stdout=output, stderr=output, check=False)
        summary = own / report.FILE
        return name, json.loads(summary.read_text()) if summary.exists() else None

    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(run, names)

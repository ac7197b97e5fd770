"""``celery worker`` and ``celery beat``, as a user starts them."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.binaries import ROOT
from harness.process import Process

_numbers = itertools.count(1)

ENVIRONMENT = {
    "C_FORCE_ROOT": "1",  # as root, a worker would refuse to accept pickle
    "PYTHONUNBUFFERED": "1",
    # Celery prefers these to an app's settings; a developer's own must never be used.
    "CELERY_BROKER_URL": "",
    "CELERY_BROKER_READ_URL": "",
    "CELERY_BROKER_WRITE_URL": "",
    "CELERY_RESULT_BACKEND": "",
}


class Worker(Process):
    """A worker for ``app``, which is what ``celery -A`` takes."""

    def __init__(
        self,
        app: str,
        *,
        pool: str = "prefork",
        concurrency: int = 4,
        env: Mapping[str, str] | None = None,
        args: Sequence[str] = (),
        loglevel: str = "INFO",
        cwd: Path = ROOT,
    ) -> None:
        name = f"worker{next(_numbers)}"
        self.hostname = f"{name}@localhost"
        super().__init__(name=name, env=ENVIRONMENT | dict(env or {}), cwd=cwd)
        self.command = [
            *(sys.executable, "-m", "celery", "-A", app, "worker"),
            f"--pool={pool}",
            f"--concurrency={concurrency}",
            f"--hostname={self.hostname}",
            f"--loglevel={loglevel}",
            *("--without-mingle", "--without-gossip", "--without-heartbeat"),
            *args,
        ]
        self.ready_line = f"{self.hostname} ready."
        if loglevel.upper() not in {"DEBUG", "INFO"}:
            self.command.append("--include=harness.announce")


class Beat(Process):
    """A scheduler for ``app``, with a schedule file of its own."""

    def __init__(
        self,
        app: str,
        *,
        env: Mapping[str, str] | None = None,
        args: Sequence[str] = (),
        cwd: Path = ROOT,
    ) -> None:
        name = f"beat{next(_numbers)}"
        super().__init__(name=name, env=ENVIRONMENT | dict(env or {}), cwd=cwd)
        self.command = [
            *(sys.executable, "-m", "celery", "-A", app, "beat"),
            f"--schedule={self.directory / 'schedule'}",
            "--loglevel=INFO",
            *args,
        ]
        self.ready_line = "beat: Starting..."

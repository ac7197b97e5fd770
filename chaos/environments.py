"""What a set-up needs besides this environment. It is put into ``.tools`` at its first use."""

import contextlib
import fcntl
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from harness import find_binary
from harness.binaries import ROOT

_TOOLS = ROOT / ".tools"


def celery(version: str) -> Path | None:
    """The folder with that Celery and the kombu of its time. None if this environment has it."""
    if metadata.version("celery").startswith(f"{version}."):
        return None
    folder = _TOOLS / f"celery-{version}"
    with _one_at_a_time():
        if not folder.exists():
            print(f"Installing Celery {version} into {folder}", flush=True)
            unfinished = _TOOLS / "celery-unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", unfinished]
            subprocess.run([*pip, f"celery=={version}.*", f"kombu[redis]=={version}.*"], check=True)
            unfinished.rename(folder)
    return folder


def rabbitmq(version: int) -> str | None:
    """The program ``rabbitmq-server-<version>``. None stands for the installed server."""
    name = f"rabbitmq-server-{version}"
    with _one_at_a_time():
        if version == 4 and not find_binary(name):
            subprocess.run([ROOT / "scripts" / "unpack-rabbitmq-4"], check=True)
    return find_binary(name)


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    _TOOLS.mkdir(exist_ok=True)
    with (_TOOLS / "chaos.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield

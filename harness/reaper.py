"""Cleans up after this process, even when it is killed.

A helper process is told over a pipe which process groups are ours. The pipe closes when we end,
however that happens, and the helper then kills those groups and removes our scratch directory.
"""

import atexit
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

_starting = threading.Lock()
_running: list[tuple[subprocess.Popen[bytes], str]] = []


def scratch_directory(name: str) -> Path:
    """A new directory that lasts as long as this process."""
    _, scratch = _helper()
    return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=scratch))


def watch(group: int) -> None:
    _tell(group)


def forget(group: int) -> None:
    _tell(-group)


def _tell(number: int) -> None:
    helper, _ = _helper()
    helper.stdin.write(b"%d\n" % number)


def _helper() -> tuple[subprocess.Popen[bytes], str]:
    with _starting:
        if not _running:
            scratch = tempfile.mkdtemp(prefix="singleton-")
            helper = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,  # out of reach of Ctrl-C
            )
            atexit.register(_finish, helper)
            _running.append((helper, scratch))
        return _running[0]


def _finish(helper: subprocess.Popen[bytes]) -> None:
    helper.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):  # a fork of ours still has the pipe
        helper.wait(timeout=5)


def _reap(scratch: str) -> None:
    groups = set()
    for number in map(int, sys.stdin):
        if number > 0:
            groups.add(number)
        else:
            groups.discard(-number)
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _reap(sys.argv[1])

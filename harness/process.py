"""A program in a process group of its own, with a log file."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from harness import network_guard, reaper
from harness.fork_server import Fork, ForkServer
from harness.waiting import wait_until


class Process:
    """Runs ``command``. It is ready once it has logged ``ready_line``, or at once without one."""

    def __init__(
        self,
        command: Sequence[object] = (),
        *,
        name: str,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        ready_line: str = "",
    ) -> None:
        self.name = name
        self.command = list(command)
        self.env = dict(env or {})
        self.directory = reaper.scratch_directory(name)
        self.cwd = cwd or self.directory
        self.log_file = self.directory / "log"
        self.log_file.touch()
        self.ready_line = ready_line
        #: Set this to start as a fork of that server, instead of as a new interpreter.
        self.fork_server: ForkServer | None = None
        self._popen: subprocess.Popen[bytes] | Fork | None = None
        self._stopped = True
        self._log_start = 0

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def start(self, *, wait: bool = True):
        if self.alive:
            raise RuntimeError(f"{self.name} is already running")
        self.stop()  # what a killed main process left behind
        self._log_start = self.log_file.stat().st_size
        self._popen = self._spawn()
        self._stopped = False
        reaper.watch(self.pid)
        return self.wait_ready() if wait else self

    def _spawn(self) -> subprocess.Popen[bytes] | Fork:
        command = [str(word) for word in self.command]
        env = network_guard.passed_on(os.environ | self.env)
        if self.fork_server:
            return self.fork_server.fork(command, env, self.cwd, self.log_file)
        with self.log_file.open("ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=self.cwd,
                env=env,
                start_new_session=True,
            )

    def wait_ready(self, timeout: float = 60):
        try:
            wait_until(
                lambda: self.is_ready() or not self.alive,
                lambda: f"{self.name} to start:\n{self.logs()}",
                timeout=timeout,
            )
            if not self.alive:
                raise RuntimeError(f"{self.name} exited with {self.returncode}:\n{self.logs()}")
        except BaseException:
            self.stop()
            raise
        return self

    def is_ready(self) -> bool:
        return self.ready_line in self.latest_logs()

    def stop(self) -> None:
        """Kill the whole group at once. For a clean shutdown, ``signal()`` and ``wait()``."""
        if self._stopped:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            self.signal_group(signal.SIGKILL)
        self._popen.wait()
        self._stopped = True
        reaper.forget(self.pid)

    def restart(self):
        self.stop()
        return self.start()

    def close(self) -> None:
        """Stop for good."""
        self.stop()

    def wait(self, timeout: float = 30) -> int:
        """Wait for the main process to end, and return its exit code."""
        return self._popen.wait(timeout)

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def alive(self) -> bool:
        return self._popen is not None and self._popen.poll() is None

    @property
    def returncode(self) -> int | None:
        return self._popen.poll()

    def child_pids(self) -> list[int]:
        return [child.pid for child in psutil.Process(self.pid).children()] if self.alive else []

    def signal(self, number: int) -> None:
        """Signal the main process alone."""
        self._popen.send_signal(number)

    def signal_group(self, number: int) -> None:
        """Signal the main process and its children."""
        if not self._stopped:
            os.killpg(self.pid, number)

    def freeze(self) -> None:
        """Pause every process, as when a virtual machine is suspended."""
        self.signal_group(signal.SIGSTOP)

    def thaw(self) -> None:
        self.signal_group(signal.SIGCONT)

    def logs(self) -> str:
        """Everything written so far, over all restarts."""
        return self.log_file.read_text(errors="replace")

    def latest_logs(self) -> str:
        """Everything written since the last start."""
        with self.log_file.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")

    def wait_for_log(self, text: str, *, count: int = 1, timeout: float = 30) -> None:
        wait_until(
            lambda: self.logs().count(text) >= count,
            f"{self.name} to log {text!r} {count} time(s)",
            timeout=timeout,
        )

"""Starts ``python -m ...`` as a fork of a process that has already done the slow imports.

The fork is a process like any other: it leads its own session, has its own environment and log,
and ends as the interpreter does. Only its parent differs, so the server is asked for its exit code.
"""

import gc
import importlib
import itertools
import json
import os
import runpy
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import reaper
from harness.binaries import ROOT
from harness.waiting import wait_until


class ForkServer:
    """Imports ``modules`` under the environment ``env``, once the first fork is asked for."""

    def __init__(self, modules: Sequence[str], env: Mapping[str, str], cwd: Path = ROOT) -> None:
        self.env = dict(env)
        self._cwd = cwd
        self._modules = modules
        self._server: subprocess.Popen[bytes] | None = None
        self._asking = threading.Lock()
        self._numbers = itertools.count()

    def fork(self, command: list[str], env: Mapping[str, str], cwd: Path, log: Path) -> "Fork":
        if command[:2] != [sys.executable, "-m"]:
            raise ValueError(f"only 'python -m' can be forked, not {command}")
        pid = self.ask(argv=command[2:], env=dict(env), cwd=str(cwd), log=str(log))
        return Fork(self, pid)

    def ask(self, **request: Any) -> Any:
        with self._asking:
            server = self._server = self._server or self._start()
            number = next(self._numbers)
            server.stdin.write(json.dumps([number, request]).encode() + b"\n")
            server.stdin.flush()
            # An earlier reply is still unread if a test's timeout interrupted the wait for it.
            for answered, reply in map(json.loads, server.stdout):
                if answered == number:
                    return reply
            raise RuntimeError(f"the fork server exited with {server.wait()}")

    def close(self) -> None:
        if self._server:
            with self._server:
                self._server.kill()
            self._server = None

    def _start(self) -> subprocess.Popen[bytes]:
        program = f"import {__name__}; {__name__}.main()"
        return subprocess.Popen(
            [sys.executable, "-c", program, reaper.scratch_directory("bytecode"), *self._modules],
            stdin=subprocess.PIPE,  # It ends when this closes, however we end.
            stdout=subprocess.PIPE,
            cwd=self._cwd,
            env=self.env,
            start_new_session=True,  # out of reach of Ctrl-C
        )


class Fork:
    """As much of ``subprocess.Popen`` as ``Process`` uses."""

    def __init__(self, server: ForkServer, pid: int) -> None:
        self.pid = pid
        self._server = server
        self._returncode: int | None = None

    def poll(self) -> int | None:
        if self._returncode is None:
            self._returncode = self._server.ask(poll=self.pid)
        return self._returncode

    def wait(self, timeout: float | None = None) -> int:
        limit = float("inf") if timeout is None else timeout
        try:
            wait_until(lambda: self.poll() is not None, timeout=limit, interval=0.005)
        except TimeoutError:
            raise subprocess.TimeoutExpired(f"process {self.pid}", limit) from None
        return self._returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:  # Its id is not given to another process before it is polled.
            os.kill(self.pid, number)


# In the server


def main() -> None:
    bytecode, *modules = sys.argv[1:]
    for module in modules:
        importlib.import_module(module)
    # Compile once what each fork imports, also where nothing may be written beside the source.
    if sys.dont_write_bytecode:
        sys.dont_write_bytecode, sys.pycache_prefix = False, bytecode
    gc.freeze()  # Or a fork's first collection would copy all the memory that it shares.
    if request := _serve():
        _become(**request)


def _serve() -> dict[str, Any] | None:
    """Returns in each fork, with its request, and in the server when its owner has gone."""
    exit_codes: dict[int, int] = {}
    for number, request in map(json.loads, sys.stdin):
        if pid := request.get("poll"):
            if pid not in exit_codes:
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    exit_codes[pid] = os.waitstatus_to_exitcode(status)
            _reply(number, exit_codes.get(pid))
        elif pid := os.fork():
            exit_codes.pop(pid, None)  # of an earlier process with the same id
        else:
            os.setsid()
            _reply(number, os.getpid())  # only now, so that its group can be signalled at once
            return request
    return None


def _reply(number: int, reply: int | None) -> None:
    os.write(sys.stdout.fileno(), json.dumps([number, reply]).encode() + b"\n")


def _become(argv: list[str], env: dict[str, str], cwd: str, log: str) -> None:
    with Path(os.devnull).open("rb") as nothing, Path(log).open("ab") as output:
        for descriptor, file in enumerate([nothing, output, output]):
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[0], sys.argv[:] = cwd, argv
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)

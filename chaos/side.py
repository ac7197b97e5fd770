"""One side of a run: its workers and callers, with the library or without.

Each of them reaches the broker and the locks through links of its own.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import Any
from xmlrpc.client import ServerProxy

from chaos import environments, log, plants
from chaos.links import Link
from chaos.scenario import CONTROL, SOFT_SHUTDOWN, TTL, Scenario
from chaos.servers import Servers
from chaos.setups import ADDED, SETUPS, SPAWNED
from chaos.wire import Pops
from harness import ForkServer, Process, Worker, package_of, reaper, release_port, reserve_port
from harness.binaries import ROOT
from harness.celery_processes import ENVIRONMENT
from harness.ports import HOST
from harness.waiting import wait_until

#: Most of a worker's start goes on these imports, so it is forked from a process that has them.
_PRELOADED = [
    "celery.app.amqp",
    "celery.app.control",
    "celery.apps.worker",
    "celery.backends.redis",
    "celery.bin.celery",
    "celery.concurrency.prefork",
    "celery.worker.components",
    "celery.worker.consumer",
    "celery.worker.strategy",
    "kombu.transport.pyamqp",
    "kombu.transport.redis",
]


class Side(contextlib.ExitStack):
    def __init__(self, name: str, directory: Path, scenario: Scenario, servers: Servers) -> None:
        super().__init__()
        self.name, self.directory, self.servers = name, directory / name, servers
        self.has_library = name != CONTROL
        self.setup = SETUPS[scenario.setup]
        self.pops: Pops = {}
        self.workers: dict[str, Worker] = {}
        #: One for each version. They take turns as one node, so their calls have one order.
        self.callers: list[ServerProxy] = []
        self.broker_links: dict[str, Link] = {}
        #: The same links if the locks are on the broker. Otherwise the control has none.
        self.lock_links: dict[str, Link] = {}
        #: Held by whoever strikes the worker's processes, or starts it again after a crash.
        self.handling = {node: threading.RLock() for node in self.setup.workers | ADDED}
        self._app = "chaos.tasks" if self.has_library else "chaos.ordinary"
        # Python and Celery look in the working directory first, so that chooses the library.
        if not self.has_library:
            self._folders = [_folder_without_library()]
        elif scenario.plant:
            self._folders = [plants.PLANTS[scenario.plant].copy_of_package().parent]
        else:
            self._folders = [package_of(version).parent for version in scenario.versions]
        self._next_folder = {
            node: itertools.islice(itertools.cycle(self._folders), number, None)
            for number, node in enumerate(self.handling)
        }
        paths = [environments.celery(self.setup.celery), ROOT, os.environ.get("PYTHONPATH")]
        self._env = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
        self._fork_servers = {
            folder: ForkServer(_PRELOADED, os.environ | self._env, folder)
            for folder in self._folders
        }

    def start(self) -> None:
        (self.directory / "counters").mkdir(parents=True)
        for fork_server in self._fork_servers.values():
            self.callback(fork_server.close)
        for node in ("caller", *self.handling):
            self.broker_links[node] = self.enter_context(self.servers.broker.link(node, self.pops))
            if self.setup.shared:
                self.lock_links[node] = self.broker_links[node]
            elif self.has_library:
                self.lock_links[node] = self.enter_context(self.servers.locks.link(node))
        for node, (pool, concurrency) in (self.setup.workers | ADDED).items():
            worker = Worker(self._app, pool=pool, concurrency=concurrency, env=self._env_of(node))
            self.workers[node] = self._own(node, worker)
        starting = [self.start_worker(node, wait=False) for node in self.setup.workers]
        for process in [*map(self._start_caller, self._folders), *starting]:
            process.wait_ready(timeout=300)

    def record(self, event: str, **facts: Any) -> None:
        log.record_in(self.directory, event, **facts)

    def start_worker(self, node: str, *, wait: bool = True, folder: Path | None = None) -> Worker:
        """A worker that fails to start has crashed, which ``revive`` notices."""
        worker = self.workers[node]
        worker.cwd = folder or next(self._next_folder[node])
        # Gevent has to patch the standard library before Celery is imported.
        worker.fork_server = None if node == "gevent" else self._fork_servers[worker.cwd]
        worker.start(wait=False)
        if wait:
            with contextlib.suppress(TimeoutError):
                wait_until(lambda: worker.is_ready() or not worker.alive, timeout=60, interval=0.2)
        return worker

    def kill_worker(self, node: str) -> None:
        """Kills what is left of it."""
        at, worker = time.monotonic(), self.workers[node]
        was_clean = not worker.alive and worker.returncode == 0
        worker.stop()
        self.record("died", victim=node, at=at, end=time.monotonic(), was_clean=was_clean)

    def note_a_crash(self, node: str) -> bool:
        """For a worker that nobody has told to stop."""
        if (worker := self.workers[node]).alive:
            return False
        self.record("crashed", victim=node, code=worker.returncode, **_last_error(worker))
        return True

    def revive(self) -> None:
        """Starts the workers that have crashed, as a supervisor would."""
        for node in self.setup.workers:
            if self.handling[node].acquire(blocking=False):
                try:
                    if self.note_a_crash(node):
                        self.kill_worker(node)
                        self.start_worker(node, wait=False)
                finally:
                    self.handling[node].release()

    def _start_caller(self, folder: Path) -> Process:
        port = reserve_port()
        self.callback(release_port, port)
        command = [sys.executable, "-m", "chaos.caller", self._app, port]
        env = self._env_of("caller")
        process = Process(command, name="caller", ready_line="Taking calls.", env=env, cwd=folder)
        process.fork_server = self._fork_servers[folder]
        self.callers.append(ServerProxy(f"http://{HOST}:{port}", allow_none=True))
        return self._own(f"caller-{len(self.callers)}", process).start(wait=False)

    def _own(self, name: str, process):
        self.callback(shutil.copy, process.log_file, self.directory / f"{name}.log")
        self.callback(process.close)
        return process

    def _env_of(self, node: str) -> dict[str, str]:
        settings = self.servers.broker.broker_settings(self.name, self.broker_links[node]) | {
            "result_backend": self.servers.results.url,
            # Publishing outlasts any fault of the broker. Plain Celery would lose the message too.
            "task_publish_retry_policy": {"max_retries": 1500, "interval_max": 0.2},
            "broker_connection_max_retries": None,
            "worker_proc_alive_timeout": 60,  # A new child may be frozen before it reports.
            "worker_soft_shutdown_timeout": SOFT_SHUTDOWN,
            "worker_enable_soft_shutdown_on_idle": True,
        }
        if node == SPAWNED:
            settings["worker_pool_start_method"] = "spawn"
        if node == "gevent":  # Or Celery 5.6 reads one socket in two greenlets, and hangs.
            settings["worker_enable_prefetch_count_reduction"] = False
        if self.has_library:
            settings["singleton_lock_ttl"] = TTL
            if not self.setup.shared:
                settings |= self.servers.locks.lock_settings(self.name, self.lock_links[node])
        own = {log.DIRECTORY: str(self.directory), log.NODE: node}
        return self._env | own | {log.SETTINGS: json.dumps(settings)}


def _last_error(worker: Worker) -> dict[str, str]:
    """The error that ended a worker, and the last function of Celery's or ours that it left."""
    text = worker.latest_logs()
    traceback = text[max(text.rfind("Unrecoverable error"), 0) :].partition("\n[")[0]
    frames = re.findall(r'File ".*/((?:celery\w*|kombu|amqp|billiard)/.*)", .* in (.*)', traceback)
    errors = re.findall(r"^([\w.]+)(?::|$)", traceback, re.MULTILINE)
    return {"error": errors[-1], "where": " ".join(frames[-1])} if errors and frames else {}


def _folder_without_library() -> Path:
    """Celery's command line imports the library if it is installed. Here that import fails."""
    folder = reaper.scratch_directory("control")
    (folder / "celery_singleton_lock.py").write_text('raise ImportError("this is the control")\n')
    return folder

"""The processes of a run.

Each worker and the caller reach the broker and the Redis that has the locks through two proxies of
their own. The results have another Redis, left in peace so that calls can be accounted for.
"""

import contextlib
import itertools
import json
import os
import shutil
import sys
import time
from pathlib import Path
from xmlrpc.client import ServerProxy

from chaos import caller, log, tasks
from chaos.brokers import BROKERS
from chaos.scenario import TTL, Scenario
from harness import (
    VERSIONS,
    Process,
    Proxy,
    RedisServer,
    Worker,
    release_port,
    reserve_port,
    running_on,
)
from harness.ports import HOST

#: Each worker's pool and concurrency.
WORKERS = {
    "prefork-1": ("prefork", 3),
    "prefork-2": ("prefork", 3),
    "threads": ("threads", 4),
    "gevent": ("gevent", 8),
}
#: A worker that runs only now and then.
ADDED = {"added": ("prefork", 2)}


class Cluster(contextlib.ExitStack):
    def __init__(self, directory: Path, scenario: Scenario) -> None:
        super().__init__()
        self.directory, self._scenario = directory, scenario
        self.workers: dict[str, Worker] = {}
        #: One for each version. They take turns as one node, so their calls have one order.
        self.callers: list[ServerProxy] = []
        self._versions = VERSIONS if scenario.mix else ("current",)
        self._next_version = {
            node: itertools.islice(itertools.cycle(self._versions), number, None)
            for number, node in enumerate(WORKERS | ADDED)
        }

    def start(self) -> None:
        self.broker = BROKERS[self._scenario.broker](self._scenario)
        self._own("broker", self.broker.server).start()
        self.redis = self._own("redis", RedisServer()).start()
        self._results = self._own("results", RedisServer()).start()
        nodes = ("caller", *WORKERS, *ADDED)
        self.proxies, self.broker_proxies = (
            {node: self.enter_context(Proxy(server.port)) for node in nodes}
            for server in (self.redis, self.broker.server)
        )
        for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
            os.environ.pop(f"CELERY_{name}", None)  # Celery would prefer a developer's own.
        os.environ.update(self._environment("caller"))
        for node, (pool, concurrency) in (WORKERS | ADDED).items():
            worker = Worker("chaos.tasks", pool=pool, concurrency=concurrency)
            self.workers[node] = self._own(node, worker)
        starting = [self.start_worker(node, wait=False) for node in WORKERS]
        for process in [*map(self._start_caller, self._versions), *starting]:
            process.wait_ready()

    def start_worker(self, node: str, *, wait: bool = True) -> Worker:
        worker = self.workers[node]
        where = running_on(next(self._next_version[node]), self._environment(node))
        worker.cwd, worker.env = where["cwd"], worker.env | where["env"]
        return worker.start(wait=wait)

    def kill_worker(self, node: str) -> None:
        """Kills what is left of it."""
        self.workers[node].stop()
        log.record("died", victim=node)

    def note_a_crash(self, node: str) -> None:
        """For a worker that nobody has told to stop."""
        if not (worker := self.workers[node]).alive:
            log.record("crashed", victim=node, code=worker.returncode)

    def _start_caller(self, version: str) -> Process:
        port = reserve_port()
        self.callback(release_port, port)
        command = [sys.executable, "-m", caller.__name__, port]
        process = Process(command, name="caller", ready_line=caller.READY, **running_on(version))
        self.callers.append(ServerProxy(f"http://{HOST}:{port}", allow_none=True))
        return self._own(f"caller-{version}", process).start(wait=False)

    def leftovers(self) -> dict[str, str]:
        """The keys that an idle system should not have, and why. Markers that expire may stay."""
        client, found = self.redis.client, {}
        for key in client.scan_iter(count=1000):
            kind = key.split(":")[2]
            if kind == "epoch":
                continue
            if client.pttl(key) == -1:
                found[key] = "it never expires"
            elif kind == "job" or (
                kind == "lock" and '"pace"' in (client.hget(key, "state") or "")
            ):
                state = json.loads(client.hget(key, "state") or "{}")
                seated = state.get("longest", 0) > time.time() * 1000
                if seated or state.get("waiters") or state.get("claims"):
                    found[key] = json.dumps(state)
            elif kind not in ("ran", "variants"):
                found[key] = "it is no marker"
        return found

    def _own(self, name: str, process):
        self.callback(shutil.copy, process.log_file, self.directory / f"{name}.log")
        self.callback(process.close)
        return process

    def _environment(self, node: str) -> dict[str, str]:
        settings = self.broker.settings(self.broker_proxies[node].port) | {
            "result_backend": self._results.url,
            "singleton_lock_url": self.proxies[node].url,
            "singleton_lock_ttl": TTL,
            "singleton_lock_prefix": node if self._scenario.break_lock else None,
            "task_acks_late": not self._scenario.strict,
            "task_reject_on_worker_lost": not self._scenario.strict,
            # Publishing outlasts any fault of the broker. Plain Celery would lose the message too.
            "task_publish_retry_policy": {"max_retries": 300, "interval_max": 0.2},
            "worker_proc_alive_timeout": 30,  # A new child may be frozen before it reports.
        }
        return {
            log.DIRECTORY: str(self.directory),
            log.NODE: node,
            tasks.SETTINGS: json.dumps(settings),
        }

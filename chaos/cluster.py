"""The processes of a run.

The locks have a Redis of their own, which each worker and the caller reach through their own
proxy. The Redis that is broker and backend is left in peace, so that calls can be accounted for.
"""

import contextlib
import itertools
import json
import os
import shutil
import time
from pathlib import Path

from chaos import log, tasks
from harness import VERSIONS, Proxy, RedisServer, Worker, running_on

TTL = 2
VISIBILITY = 5
#: Each worker's pool and concurrency.
WORKERS = {
    "prefork-1": ("prefork", 3),
    "prefork-2": ("prefork", 3),
    "threads": ("threads", 4),
    "gevent": ("gevent", 8),
}


class Cluster(contextlib.ExitStack):
    """With ``broken``, each worker keeps its locks under its own prefix, and excludes nobody.

    With ``mix``, half the workers begin on the released version, and a restart changes a worker's.
    """

    def __init__(self, directory: Path, *, broken: bool = False, mix: bool = False) -> None:
        super().__init__()
        self.directory, self._broken = directory, broken
        self.workers: dict[str, Worker] = {}
        self._versions = {
            node: itertools.islice(itertools.cycle(VERSIONS if mix else ["current"]), number, None)
            for number, node in enumerate(WORKERS)
        }

    def start(self) -> None:
        self.broker = self._own("broker", RedisServer()).start()
        self.redis = self._own("redis", RedisServer()).start()
        self.proxies = {
            node: self.enter_context(Proxy(self.redis.port)) for node in ("caller", *WORKERS)
        }
        for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
            os.environ.pop(f"CELERY_{name}", None)  # Celery would prefer a developer's own.
        os.environ.update(self._environment("caller"))
        for node, (pool, concurrency) in WORKERS.items():
            where = running_on(next(self._versions[node]), self._environment(node))
            worker = Worker("chaos.tasks", pool=pool, concurrency=concurrency, **where)
            self.workers[node] = self._own(node, worker).start(wait=False)
        for worker in self.workers.values():
            worker.wait_ready()

    def restart(self, node: str) -> None:
        self.workers[node].cwd = running_on(next(self._versions[node]))["cwd"]
        self.workers[node].restart()

    def undelivered(self) -> int:
        """Messages on the broker, or with a worker that has yet to acknowledge them."""
        return sum(self.broker.client.pipeline().llen("celery").hlen("unacked").execute())

    def leftovers(self) -> dict[str, str]:
        """The keys that an idle system should not have, and why. Markers that expire may stay."""
        client, found = self.redis.client, {}
        for key in client.scan_iter(count=1000):
            kind = key.split(":")[2]
            if kind == "epoch":
                continue
            if client.pttl(key) == -1:
                found[key] = "it never expires"
            elif kind == "job":
                state = json.loads(client.hget(key, "state") or "{}")
                seated = state.get("longest", 0) > time.time() * 1000
                if seated or state.get("waiters") or state.get("claims"):
                    found[key] = json.dumps(state)
            elif kind != "ran":
                found[key] = "it is no marker"
        return found

    def _own(self, name: str, process):
        self.callback(shutil.copy, process.log_file, self.directory / f"{name}.log")
        self.callback(process.close)
        return process

    def _environment(self, node: str) -> dict[str, str]:
        settings = {
            "broker_url": self.broker.url,
            "result_backend": self.broker.url,
            "singleton_lock_url": self.proxies[node].url,
            "singleton_lock_ttl": TTL,
            "singleton_lock_prefix": node if self._broken else None,
            # Together, these bring back within seconds whatever a dead process held.
            "task_acks_late": True,
            "task_reject_on_worker_lost": True,
            "broker_transport_options": {
                "visibility_timeout": VISIBILITY,
                "unacked_mutex_expire": 2,
                "unacked_restore_interval": 1,
                "unacked_restore_throttle": 1,
            },
            "worker_proc_alive_timeout": 30,  # A new child may be frozen before it reports.
        }
        return {
            log.DIRECTORY: str(self.directory),
            log.NODE: node,
            tasks.SETTINGS: json.dumps(settings),
        }

"""The servers of a run. The results have a Redis that is left in peace, so that every call can be
accounted for."""

import contextlib
import json
import re
import shutil
import time
from pathlib import Path
from typing import Any

from redis import Redis

from chaos.rabbitmq_service import RabbitService
from chaos.redis_service import RedisService
from chaos.scenario import LIBRARY
from chaos.setups import Setup
from harness import RedisServer

#: The seconds for which the library keeps what a message on its way may need.
_MEMORY = 70 * 60
#: The seconds for which it keeps a cancel, in the job's record and in the set of revoked ids.
_CANCELLED_FOR = 30 * 24 * 3600


class Servers(contextlib.ExitStack):
    def __init__(self, directory: Path, setup: Setup) -> None:
        super().__init__()
        self._directory = directory
        self.results = RedisServer()
        if setup.rabbitmq:
            self.broker = RabbitService(setup)
            self.locks = RedisService("plain", is_broker=False)
        else:
            self.broker = RedisService(setup.broker, is_broker=True, prefix=setup.prefix)
            self.locks = (
                self.broker if setup.shared else RedisService(setup.broker, is_broker=False)
            )
        self._lock_prefix = f"{self.locks.prefix}{{singleton}}:1:"

    def start(self) -> None:
        self.enter_context(self.results)
        for service, role in {self.locks: "locks", self.broker: "broker"}.items():
            for name, process in service.processes.items():
                self.callback(shutil.copy, process.log_file, self._directory / f"{role}-{name}.log")
                self.callback(process.close)
            service.start()

    def flush_locks(self) -> None:
        """Deletes the library's keys at once, and spares a broker's in the same database."""
        script = "for _, key in ipairs(redis.call('KEYS', ARGV[1])) do redis.call('DEL', key) end"
        with self.locks.client(LIBRARY) as client:
            client.eval(script, 0, f"{self._lock_prefix}*")

    def leftovers(self) -> list[dict[str, Any]]:
        """The keys that an idle system should not have, and why. Markers that expire may stay."""
        with self.locks.client(LIBRARY) as client:
            keys = list(client.scan_iter(f"{self._lock_prefix}*", count=1000))
            if f"{self._lock_prefix}epoch" not in keys:
                return [{"what": self._lock_prefix, "why": "the library's keys are not there"}]
            return [{"what": key} | why for key in keys if (why := self._why_not(client, key))]

    def _why_not(self, client: Redis, key: str) -> dict[str, Any] | None:
        name = key.removeprefix(self._lock_prefix)
        kind, lasts = name.partition(":")[0], client.pttl(key) / 1000
        if kind == "epoch":
            return None
        if lasts == -0.001:
            return {"why": "it never expires"}
        if kind in ("ran", "variants", "order") or (kind == "revoked" and lasts <= _CANCELLED_FOR):
            return None
        if kind == "line":  # It expires with its record, which shows whether anyone still waits.
            record = self._lock_prefix + name.removeprefix("line:")
            if "cancelled" in json.loads(client.hget(record, "state") or "{}"):
                return None
        why = client.hget(key, "state") or "{}" if kind in ("job", "lock") else "it is no marker"
        if kind in ("job", "lock"):
            state = json.loads(why)
            deadlines = [state.get("longest", 0), *(state.get("waiters") or {}).values()]
            if max(deadlines) > time.time() * 1000:
                return {"why": why}
            if "cancelled" in state and lasts <= _CANCELLED_FOR:
                # The cancel keeps the key, so only a claim that has not expired is left over.
                ends = [claim["ends"] for claim in (state.get("claims") or {}).values()]
                if (lasts := max(ends, default=0) / 1000 - time.time()) <= 0:
                    return None
            is_unused_lock = kind == "lock" and state and "pace" not in state
            if not (is_unused_lock or state.get("waiters") or state.get("claims")):
                return None
        # Nobody keeps it alive, so it may be waiting for a message that will never come.
        task = re.search(r"job:([^:]+)", name)
        return {"why": why, "task": task and task[1], "written": time.monotonic() + lasts - _MEMORY}

"""Keeps each key as a Redis string, which expires at its timeout."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, urlparse

import redis

from ....errors import ConfigurationError
from ...clients import fake_client
from ..exceptions import AlreadyQueued

#: The task id of the call that is setting its key, which becomes the key's value. It cannot be an
#: argument of ``raise_or_lock``, because users' subclasses override that method.
calling_task_id: ContextVar[str | None] = ContextVar("singleton_calling_task_id", default=None)


def parse_url(url: str) -> dict[str, Any]:
    """The keywords for ``redis.Redis``. The URL is read as celery-once reads it, and not as
    redis-py would: a user name is ignored, and a password is not percent-decoded."""
    parts = urlparse(url)
    found: dict[str, Any]
    if parts.scheme == "redis+socket":
        found = {"unix_socket_path": parts.path}
    elif parts.scheme in ("redis", "rediss"):
        database = parts.path.lstrip("/")
        found = {
            "host": parts.hostname,
            "port": parts.port,
            "password": parts.password,
            "db": database.isdigit() and database,
            "ssl": parts.scheme == "rediss",
        }
    else:
        raise ConfigurationError(
            "ONCE['settings']['url'] must start with redis://, rediss:// or redis+socket://"
        )
    found = {name: value for name, value in found.items() if value} | dict(parse_qsl(parts.query))
    numbers = {"db": int, "socket_timeout": float}
    return found | {name: read(found[name]) for name, read in numbers.items() if name in found}


def get_redis(settings: Mapping[str, Any]) -> Any:
    return fake_client() or _client(str(settings.get("url")))


@cache
def _client(url: str) -> redis.Redis:
    return redis.Redis(**parse_url(url))


class Redis:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._redis = get_redis(settings)
        #: Whether a caller waits for the key, for at most ``blocking_timeout`` seconds.
        self.blocking = settings.get("blocking", False)
        self.blocking_timeout = settings.get("blocking_timeout", 1)

    @property
    def redis(self) -> Any:
        return self._redis

    def raise_or_lock(self, key: str, timeout: float | None) -> None:
        lock = self.redis.lock(key, timeout, blocking_timeout=self.blocking_timeout)
        if not lock.acquire(blocking=bool(self.blocking), token=calling_task_id.get()):
            raise AlreadyQueued(self.redis.pttl(key) / 1000)

    def clear_lock(self, key: str) -> Any:
        return self.redis.delete(key)

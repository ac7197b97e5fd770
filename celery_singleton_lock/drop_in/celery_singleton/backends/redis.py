"""Keeps each key as a Redis string, whose value is the job's task id."""

from __future__ import annotations

import re
from typing import Any

import redis

from ....errors import ConfigurationError
from ...clients import fake_client
from .base import BaseBackend


class RedisBackend(BaseBackend):
    _client: Any = None

    def __init__(self, url: str, **kwargs: Any) -> None:
        self._url, self._kwargs = url, kwargs

    @property
    def redis(self) -> Any:
        """The client. It is made at its first use, so that a test with ``singleton_locks`` needs
        no URL."""
        if client := fake_client() or self._client:
            return client
        if not str(self._url).startswith(("redis://", "rediss://", "unix://")):
            raise ConfigurationError(
                "Singleton needs a URL that starts with redis://, rediss:// or unix://. "
                "Set singleton_backend_url."
            )
        self._client = redis.Redis.from_url(self._url, decode_responses=True, **self._kwargs)
        return self._client

    @redis.setter
    def redis(self, client: Any) -> None:
        """A subclass may bring its own client, as for Sentinel."""
        self._client = client

    def lock(self, lock: str, task_id: str, expiry: int | None = None) -> bool:
        return bool(self.redis.set(lock, task_id, ex=expiry, nx=True))

    def unlock(self, lock: str) -> None:
        self.redis.delete(lock)

    def get(self, lock: str) -> str | None:
        task_id: str | None = self.redis.get(lock)
        return task_id

    def clear(self, key_prefix: str) -> None:
        literal = re.sub(r"[][*?\\]", r"\\\g<0>", key_prefix)
        for key in self.redis.scan_iter(match=f"{literal}*", count=1000):
            self.redis.delete(key)

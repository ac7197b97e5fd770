"""The check that ends every test with a Redis: the library leaves nothing behind."""

import json
import re

import pytest
from redis import Redis

from harness import wait_until

_KEY = re.compile(r"\{.*?\}:1:(?P<kind>[^:]+)", re.DOTALL)
_MAY_REMAIN = {"epoch", "ran", "revoked", "variants"}


def library_keys(client: Redis) -> list[str]:
    """The library's keys, under any prefix, other than the epoch and the markers of past runs."""
    keys = client.scan_iter(match="{*}:*", count=1000)
    return sorted(key for key in keys if not _may_remain(client, key))


def _may_remain(client: Redis, key: str) -> bool:
    kind = (match := _KEY.match(key)) and match["kind"]
    if kind not in ("job", "lock") or client.type(key) == "string":
        return kind in _MAY_REMAIN
    # A record is a marker too, if it only remembers a min_interval, a pace or the newest rank.
    state = json.loads(client.hget(key, "state") or '{"newest": "deleted since the scan"}')
    busy = any(state.get(name) for name in ("taken", "claims", "waiters", "started", "lost"))
    return not busy and any(map(state.get, ("recent", "newest", "pace")))


def undelivered(client: Redis) -> int:
    """Messages in a Redis broker's default queue, or held by a worker."""
    return client.llen("celery") + client.hlen("unacked")


def check_for_leaks(clients: list[Redis], timeout: float = 15) -> None:
    """Fail unless the work drains and every key is deleted. A key that would expire is a leak."""

    def remaining() -> list[str]:
        found = []
        for client in clients:
            if count := undelivered(client):
                found.append(f"{count} message(s) in the broker")
            for key in library_keys(client):
                client.persist(key)
                found.append(key)
        return found

    try:
        wait_until(lambda: not remaining(), timeout=timeout)
    except TimeoutError:
        message = f"left in Redis (mark the test leaves_keys if that is right): {remaining()[:20]}"
        raise pytest.fail.Exception(message, pytrace=False) from None

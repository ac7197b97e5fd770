"""The check that ends every test with a Redis: the library leaves nothing behind."""

import re

import pytest
from redis import Redis

from harness import wait_until

_KEY = re.compile(r"\{.*?\}:1:(?P<kind>[^:]+)", re.DOTALL)
_MAY_REMAIN = {"epoch", "ran"}


def library_keys(client: Redis) -> list[str]:
    """The library's keys, under any prefix, other than the epoch and the markers of past runs."""
    keys = client.scan_iter(match="{*}:*", count=1000)
    return sorted(k for k in keys if not (m := _KEY.match(k)) or m["kind"] not in _MAY_REMAIN)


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

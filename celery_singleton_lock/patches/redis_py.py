"""The private names of redis-py."""

from __future__ import annotations

from typing import Any

from redis.connection import Connection

from . import patch
from .checks import expect_attributes


@patch("redis-py's socket")
def check_socket() -> None:
    """Celery's loop watches the socket of the worker's subscription, to learn when there is a
    wake-up to read. Redis-py has no public way to get a connection's socket.

    If redis-py renames it: asking for that socket raises ``AttributeError``.
    """
    unconnected = Connection()  # type: ignore[no-untyped-call]
    expect_attributes(unconnected, "_sock")


def socket_of(connection: Any) -> Any:
    """Returns the socket of a redis-py connection, or None while it is not connected."""
    return connection._sock

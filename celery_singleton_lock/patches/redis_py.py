"""The private names of redis-py."""

from __future__ import annotations

from typing import Any

from redis.connection import Connection

from . import patch
from .checks import expect_attributes


@patch("redis-py's socket")
def check_socket() -> None:
    """A waiter sleeps until its subscription's socket has a wake-up to read. Redis-py has no public
    way to get a connection's socket.

    If redis-py renames it: waiting for a wake-up on that socket raises ``AttributeError``.
    """
    unconnected = Connection()  # type: ignore[no-untyped-call]
    expect_attributes(unconnected, "_sock")


def socket_of(connection: Any) -> Any:
    """Returns the socket of a redis-py connection, or None while it is not connected."""
    return connection._sock

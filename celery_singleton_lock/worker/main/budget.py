"""Limits the memory that a worker's waiters take. Past the limit, the newest drop their bodies."""

from __future__ import annotations

from collections.abc import Iterator

from .waiter import Waiter

#: The bytes that a worker's waiters are to fit in together. Only bodies are dropped for it, so tens
#: of thousands of waiters exceed it. Their number is limited by ``MOST_WAITERS`` in line.py.
BYTES = 48 * 10**6
#: About how many bytes a waiter takes without its request, and how many the request's objects add.
_WAITER_BYTES, _REQUEST_BYTES = 2000, 5000
#: The bytes of memory that one byte of a body costs. A request has the body in four forms, such as
#: raw and decoded, and fragments as much memory again.
_BYTES_PER_BODY_BYTE = 8
#: The bytes that are left for bodies however many wait. With none, a waiter that was given back at
#: its turn could lose its body again as it arrives, and each job would cost two deliveries.
_LEAST_FOR_BODIES = 2 * 10**6


class BodyBudget:
    """Estimates the memory of waiters' bodies, and chooses which are to be dropped. It leaves out a
    waiter whose turn has come, one whose message is not held, and a revoked or expired one that may
    be a copy. Those never lose their bodies."""

    def __init__(self) -> None:
        #: The waiters whose bodies are counted, oldest first, with the bytes that each would free.
        #: Those of ``needing_bodies`` are among them.
        self._bodies: dict[Waiter, int] = {}
        self._body_bytes = 0
        #: The waiters, oldest first, whose messages RabbitMQ's class can give back safely only with
        #: their bodies. Once given back they come from the holding queue, and can then drop them.
        self.needing_bodies: dict[Waiter, None] = {}

    def add(self, waiter: Waiter, *, can_drop_body: bool) -> None:
        """Counts the waiter's body against the limit, until it leaves the phase ``WAITING``. It
        drops nothing: ``Line._drop_excess_bodies`` does."""
        size = _REQUEST_BYTES + _BYTES_PER_BODY_BYTE * len(waiter.message.body or "")
        self._bodies[waiter] = size
        self._body_bytes += size
        if not can_drop_body:
            self.needing_bodies[waiter] = None

    def remove(self, waiter: Waiter) -> None:
        """Stops counting the waiter's body. ``WaiterTable.refile`` calls this for every waiter that
        leaves the phase ``WAITING``, also for one that was never counted or has dropped its
        body."""
        self._body_bytes -= self._bodies.pop(waiter, 0)
        self.needing_bodies.pop(waiter, None)

    def pop_excess(self, waiting: int) -> Iterator[Waiter]:
        """Yields the newest waiters until the rest fit, and stops counting them. The caller drops
        each one's body, or gives back one of ``needing_bodies``. ``waiting`` is how many waiters
        the worker has, with or without a body."""
        while self._body_bytes > max(BYTES - _WAITER_BYTES * waiting, _LEAST_FOR_BODIES):
            waiter, size = self._bodies.popitem()
            self._body_bytes -= size
            yield waiter

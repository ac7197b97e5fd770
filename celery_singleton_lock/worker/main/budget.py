"""The memory that a worker gives to waiting messages. The first to come keep their bodies."""

from __future__ import annotations

from collections.abc import Iterator

from .ticket import Ticket

BYTES = 48 * 10**6
#: About what a ticket takes by itself, and what its request's objects add.
_TICKET, _REQUEST = 2000, 5000
#: A request has its body in four forms, and leaves as much again in gaps between them.
_BODY_COPIES = 8
#: However many wait, this much is left for bodies, or each job would go through the broker again.
_LEAST_FOR_BODIES = 2 * 10**6


class Budget:
    def __init__(self) -> None:
        #: Those whose bodies could be dropped, oldest first, with the bytes that this would free.
        self._bodies: dict[Ticket, int] = {}
        self._body_bytes = 0

    def add(self, ticket: Ticket) -> None:
        """Its body may be dropped."""
        size = self._bodies[ticket] = _REQUEST + _BODY_COPIES * len(ticket.raw.body or "")
        self._body_bytes += size

    def remove(self, ticket: Ticket) -> None:
        self._body_bytes -= self._bodies.pop(ticket, 0)

    def excess(self, waiting: int) -> Iterator[Ticket]:
        """The tickets that must drop their bodies, when that many wait."""
        while self._body_bytes > max(BYTES - _TICKET * waiting, _LEAST_FOR_BODIES):
            ticket, size = self._bodies.popitem()
            self._body_bytes -= size
            yield ticket

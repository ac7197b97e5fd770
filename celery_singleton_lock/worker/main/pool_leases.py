"""How the main process sees whether a job in the pool has been granted its locks."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...locking import heartbeat
from ...store import Holder, Message

if TYPE_CHECKING:
    from .child_leases import ChildLeaseRenewer
    from .request import SingletonRequest

#: A job that has been in the pool for this many seconds is announced as started, even if its lease
#: was never seen, as under a pool whose processes do not share their leases with this one.
_SURELY_STARTED = 10.0


class PoolLeases:
    """A thread's or a greenlet's lease is in this process's heartbeat. A prefork child lists its
    leases in a table that it shares with ``children``, which is None under other pools."""

    def __init__(self, children: ChildLeaseRenewer | None) -> None:
        self._children = children

    def has_locks(self, request: SingletonRequest) -> bool:
        """Whether the request's job holds its locks at this moment. It reads leases in memory and
        never asks Redis, so it is false under a pool whose processes do not share theirs."""
        return any(holder.token == request.token for holder, _ in self._leases_near(request))

    def holder_and_message(self, request: SingletonRequest) -> tuple[Holder, Message] | None:
        """What the job was granted its locks as, or None if it holds none. That can differ from
        what the main process reads in the request, which trusts the identity and the locks in the
        caller's header."""
        for holder, message in self._leases_near(request):
            if holder.token == request.token and isinstance(message, Message):
                return holder, message
        return None

    def announce_starts(self, running: Sequence[SingletonRequest]) -> None:
        """Sends the withheld "task-started" event of each job that has its locks by now."""
        unannounced = [
            (request, events, started_at)
            for request in running
            if (events := request.withheld_events) and (started_at := events.started_at)
        ]
        here = {each.holder.token for each in heartbeat.leases()} if unannounced else set()
        for request, events, started_at in unannounced:
            in_child = (holder.token for holder, _ in self._leases_of_child(request))
            has_locks = request.token in here or request.token in in_child
            if has_locks or time.time() - started_at > _SURELY_STARTED:
                events.flush()

    def _leases_near(self, request: SingletonRequest) -> list[tuple[Holder, object]]:
        """The leases among which the request's would be: this process's, and its child's."""
        here = [(each.holder, each.note) for each in heartbeat.leases()]
        return [*here, *self._leases_of_child(request)]

    def _leases_of_child(self, request: SingletonRequest) -> Sequence[tuple[Holder, object]]:
        return self._children.entries_of(request.worker_pid) if self._children else ()

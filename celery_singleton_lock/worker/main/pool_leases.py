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
    """Reads in memory which jobs hold their locks. A thread's or a greenlet's lease is in this
    process's heartbeat. A prefork child lists its leases in a table that it shares with
    ``children``, which is None under other pools."""

    def __init__(self, children: ChildLeaseRenewer | None) -> None:
        self._children = children

    def has_locks(self, request: SingletonRequest) -> bool:
        """Whether the request's job holds its locks at this moment. It reads leases in memory and
        never asks Redis, so it is false under a pool whose processes do not share theirs. Its one
        use is at a hard time limit, where ``after_return`` is skipped for a job without locks."""
        return any(
            holder.token == request.token for holder, _ in self._leases_here_and_in_child(request)
        )

    def holder_and_message(self, request: SingletonRequest) -> tuple[Holder, Message] | None:
        """What the job was granted its locks as, or None if it holds none. That can differ from
        what the main process reads in the request, which trusts the identity and the locks in the
        caller's header."""
        for holder, message in self._leases_here_and_in_child(request):
            if holder.token == request.token and isinstance(message, Message):
                return holder, message
        return None

    def announce_starts(self, running: Sequence[SingletonRequest]) -> None:
        """Sends the withheld "task-started" event of each job that has its locks by now, or has
        been in the pool for ``_SURELY_STARTED``. It is called at each tick, and as the line
        closes."""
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

    def _leases_here_and_in_child(self, request: SingletonRequest) -> list[tuple[Holder, object]]:
        """All leases of this process and of the child that has the request, also those of other
        jobs and of ``hold()``. Each is a holder and, if it is a job's, its ``Message``."""
        here = [(each.holder, each.note) for each in heartbeat.leases()]
        return [*here, *self._leases_of_child(request)]

    def _leases_of_child(self, request: SingletonRequest) -> Sequence[tuple[Holder, object]]:
        """All leases of the prefork child that has accepted the request. There are none under other
        pools."""
        return self._children.entries_of(request.worker_pid) if self._children else ()

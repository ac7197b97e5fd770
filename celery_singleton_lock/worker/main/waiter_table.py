"""The waiters of one connection to the broker, by phase."""

from __future__ import annotations

import threading
from time import monotonic
from typing import TYPE_CHECKING

from .budget import BodyBudget
from .phase import Phase
from .waiter import Waiter

if TYPE_CHECKING:
    from ...locking.ticket_renewer import TicketRenewer
    from ...store import Holder, Message
    from ...store.verdicts import Verdict


class WaiterTable:
    """The deliveries that have joined a line on one connection to the broker, until they leave the
    pool. Others read its dictionaries, which are by token. Only ``Mover.move`` changes them."""

    def __init__(self, renewer: TicketRenewer[Waiter]) -> None:
        #: The name under which Redis knows this worker's tickets, and sends it their wake-ups.
        self.process_name = renewer.name
        #: Guards this table, and the classes that work on it: ``Line`` and its parts. They run on
        #: the consumer's loop, but a job can end in a pool's thread, and under gevent and eventlet
        #: the loop is several greenlets.
        #:
        #: Lock order: take this before the broker's mutex, never after it. Nearly every change of a
        #: line calls the broker, so nothing that holds the broker's mutex may wait for this one.
        self.mutex = threading.RLock()
        self.waiting: dict[str, Waiter] = {}
        #: In the order in which their turns came.
        self.ready: dict[str, Waiter] = {}
        #: Those that have been sent to the pool. They stay here until they have left it, so that
        #: their reserved permits are renewed for as long as the pool may take to ask for them. So
        #: this has running jobs too, but only those that came through a line.
        self.submitted: dict[str, Waiter] = {}
        #: For each of ``ready`` and ``submitted``, when its turn came, by ``time.monotonic()``.
        self.ready_since: dict[str, float] = {}
        self.budget = BodyBudget()
        self._renewer = renewer
        self._by_phase = {
            Phase.WAITING: self.waiting,
            Phase.READY: self.ready,
            **dict.fromkeys((Phase.IN_POOL, Phase.RUNNING, Phase.MUST_WAIT), self.submitted),
        }

    def find(self, token: str, phase: Phase) -> Waiter | None:
        """The waiter of the request that has this token and phase, if it has joined a line. It is
        None for a request that went straight to the pool, or that joined a line on an earlier
        connection."""
        waiters = self._by_phase.get(phase)
        return waiters.get(token) if waiters else None

    def waiting_in_order(self) -> list[Waiter]:
        """Those in the phase ``WAITING``, of all lines together, by ticket number and then by
        arrival."""
        return sorted(self.waiting.values(), key=Waiter.order)

    def refile(self, waiter: Waiter, before: Phase, to: Phase) -> None:
        """Files a waiter under its new phase. In a phase that has no dictionary here it is no
        longer a waiter, and its ticket and its reserved permits are no longer renewed. They are not
        freed here: ``Mover`` tells Redis."""
        source, target = self._by_phase.get(before), self._by_phase.get(to)
        if source is target:
            return
        with self.mutex:
            if source is not None:
                source.pop(waiter.token, None)
            if before is Phase.WAITING:
                self.budget.remove(waiter)
            if target is None:
                self.ready_since.pop(waiter.token, None)
                self._renewer.remove(waiter)
            else:
                target[waiter.token] = waiter
            if to is Phase.READY:
                self.ready_since[waiter.token] = monotonic()

    def note_verdict(
        self, waiter: Waiter, holder: Holder, message: Message, verdict: Verdict
    ) -> None:
        """Has the ticket and the permits renewed that the waiter has according to this verdict, in
        place of those that it had before. It also has the request announce the verdict, which shows
        a joined message as revoked. It changes no phase."""
        self._renewer.remove(waiter)
        waiter.note_verdict(holder, message, verdict)
        self._renewer.add(waiter)

"""The ``TicketRenewer`` that all waiting coroutines of a process share, and its thread.

A thousand coroutines then cost one subscription, and one request to renew their tickets.
"""

from __future__ import annotations

import asyncio
import threading
from contextlib import suppress
from time import monotonic

from ..runtime import threads
from ..store import Store, waiter_name
from .lock_request import RENEW_EVERY, LockRequest
from .ticket_renewer import TicketRenewer

#: The most seconds for which the thread waits for a wake-up, before it checks whether to end.
_READ_FOR = 0.05
#: Seconds without a waiting coroutine, after which the thread ends and closes its connections.
_END_AFTER_IDLE = 5.0


class WaitingCoroutine:
    """A coroutine in ``async with hold()``, as a ticket. Create it on the coroutine's event loop.

    Every method but ``wake`` may block, and so is called from the executor's threads.
    """

    def __init__(self, request: LockRequest) -> None:
        self.request, self.token, self.keeps = request, request.token, request.keeps
        self.awaited: str | None = None
        self.loop = asyncio.get_running_loop()
        #: Set when the coroutine should ask again.
        self.woken = asyncio.Event()
        self._shared: _SharedRenewer | None = None

    def join(self) -> str:
        """Adds it to the process's renewer, whose name it returns. That may have to connect."""
        registry, store = _registry(), self.request.store
        with registry.mutex:
            if not self._shared:
                if store not in registry.renewers:
                    registry.renewers[store] = _SharedRenewer(store, self.request.holder.ttl)
                self._shared = registry.renewers[store]
                self._shared.add(self)
        return self._shared.renewer.name

    def note_verdict(self) -> None:
        """Tells the renewer in which line the coroutine stands, after it was told to wait."""
        self.join()  # It has not joined yet if Redis has never answered it.
        if shared := self._shared:
            with shared.mutex:
                if shared.renewer.has(self.token):  # It is gone if its event loop has been closed.
                    shared.renewer.move(self, self.request.blocking_record())

    def leave(self) -> None:
        if shared := self._shared:
            with shared.mutex:
                shared.renewer.remove(self)

    def wake(self) -> None:
        with suppress(RuntimeError):  # Its event loop is closed.
            self.loop.call_soon_threadsafe(self.woken.set)


class _SharedRenewer:
    """The renewer of one process at one store, with its thread."""

    def __init__(self, store: Store, ticket_ttl: float) -> None:
        self._store, self._own_store = store, store.for_background()
        # A coroutine whose event loop has stopped would hold up its line. So it loses its turn, and
        # asks again if that loop runs again.
        self.renewer = TicketRenewer[WaitingCoroutine](
            self._own_store,
            waiter_name(),
            ticket_ttl,
            can_take_turn=lambda coroutine: coroutine.loop.is_running(),
            renew_every=RENEW_EVERY,
        )
        #: Guards every change to the tickets. No event loop ever takes it.
        self.mutex = threading.Lock()
        self._needed_at, self._has_ended = monotonic(), False
        self._check_at = 0.0
        threads.repeat(
            self._step,
            lambda: self._has_ended,
            name="coroutine-tickets",
            then=self._close,
            may_be_green=True,
        )

    def add(self, coroutine: WaitingCoroutine) -> None:
        """All tickets last for the shortest lease among them."""
        with self.mutex:
            self.renewer.ticket_ttl = min(self.renewer.ticket_ttl, coroutine.request.holder.ttl)
            self.renewer.add(coroutine)

    def end_if_idle(self) -> None:
        registry = _registry()
        with registry.mutex:
            if not (self.renewer.tickets or self._has_ended):
                self._has_ended = True
                del registry.renewers[self._store]

    def _step(self) -> float:
        woken, has_renewed = self.renewer.wait(_READ_FOR)
        for coroutine in [*woken, *self._polling()] if has_renewed else woken:
            coroutine.wake()
        if (now := monotonic()) >= self._check_at:
            self._check_at = now + _READ_FOR
            self._review_tickets()
        return 0

    def _polling(self) -> list[WaitingCoroutine]:
        """The coroutines that must ask again after a renewal. One request breaks a deadlock for its
        whole line, so of those that Redis has answered, only one in each line asks."""
        unanswered, first_in_line = [], dict[str | None, WaitingCoroutine]()
        for coroutine in self.renewer.tickets.copy().values():
            if not coroutine.request.verdict:
                unanswered.append(coroutine)
            elif coroutine.request.must_poll():
                first_in_line.setdefault(coroutine.awaited, coroutine)
        return [*unanswered, *first_in_line.values()]

    def _review_tickets(self) -> None:
        """Drops the coroutines whose event loop was closed, as they will never leave by themselves.
        Ends the thread if none has waited for a while."""
        renewer = self.renewer
        with self.mutex:
            for coroutine in [each for each in renewer.tickets.values() if each.loop.is_closed()]:
                renewer.remove(coroutine)
            if renewer.tickets:
                self._needed_at = monotonic()
                renewer.ticket_ttl = min(
                    each.request.holder.ttl for each in renewer.tickets.values()
                )
        if monotonic() > self._needed_at + _END_AFTER_IDLE:
            self.end_if_idle()

    def _close(self) -> None:
        self.renewer.wakeups.close()
        self._own_store.close()


class _Registry:
    """The shared renewers of one process."""

    def __init__(self) -> None:
        self.renewers: dict[Store, _SharedRenewer] = {}
        #: Keeps a coroutine from joining a renewer whose thread is about to end.
        self.mutex = threading.Lock()


_registry = threads.per_process(_Registry)


def _end_idle_renewers() -> None:
    for shared in _registry().renewers.copy().values():
        shared.end_if_idle()


threads.at_wind_down(_end_idle_renewers)

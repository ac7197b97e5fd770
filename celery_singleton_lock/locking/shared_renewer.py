"""The ``TicketRenewer`` that a process's blocked threads, greenlets and coroutines share.

A thousand of them then cost one thread, one subscription, and one request to renew their tickets.
Under gevent and eventlet that thread is a greenlet, and each real thread has its own.

A soft time limit can be raised at any line that a blocked thread runs, and must not stop the
others. So a waiter takes no mutex: it only adds itself to a dict, and removes itself. Only the
renewer's own thread touches the ``TicketRenewer`` and its connections.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ..runtime import green, report, threads
from ..store import Store, waiter_name
from .lock_request import RENEW_EVERY, LockRequest
from .ticket_renewer import TicketRenewer

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from .lease import Grant

#: Seconds for which the thread reads wake-ups, before it checks whether a renewal is due.
_READ_FOR = 0.05
#: Seconds without a waiter, after which the thread ends and closes its connections.
_END_AFTER_IDLE = 5.0


class WaitingRequest:
    """A ``hold()`` or a direct call as a ticket, from its first request until it stops waiting.

    The renewer's thread calls ``on_wake`` when the owner should ``ask`` again. ``loop`` is the
    event loop of an ``async with hold()``, and None for a thread or a greenlet.
    """

    def __init__(
        self,
        request: LockRequest,
        on_wake: Callable[[], object],
        loop: AbstractEventLoop | None = None,
    ) -> None:
        self.request, self.loop, self._on_wake = request, loop, on_wake
        self.token, self.keeps = request.holder.token, tuple(request.holder.records)
        self.awaited: str | None = None
        #: When it was first woken since it last asked, or None if it has not been.
        self._woken_at: float | None = None
        self._renewer: _SharedRenewer | None = None

    def ask(self) -> Grant | None:
        """Asks Redis for the locks, which blocks. After None, the owner must sleep until it is
        woken or ``request.pause()`` is over, and ask again. To give up, it calls ``leave``."""
        self._woken_at = None
        if grant := self.request.ask(self._join):
            self.leave()
            return grant
        self.awaited = self.request.blocking_record()
        self._join()  # It has not joined if Redis has never answered, and it may have been dropped.
        return None

    def leave(self) -> None:
        """Stops the renewal of its ticket. Nothing is sent to Redis."""
        if self._renewer:
            self._renewer.waiting.pop(self.token, None)
            if green.hub_may_stop():  # The renewer's greenlet would never close its connections.
                self._renewer.end_if_idle()

    def wake(self) -> None:
        """Has its owner ask again. Only the renewer's thread calls this, and never blocks in it."""
        self._woken_at = self._woken_at or monotonic()
        self._on_wake()

    def can_take_turn(self) -> bool:
        """False for a coroutine whose event loop has stopped, which would hold up its line. A
        permit that is reserved for it is passed on, and it asks again if that loop runs again."""
        return self.loop is None or self.loop.is_running()

    def is_abandoned(self) -> bool:
        """Whether it was woken a lease ago, and has not asked since. Its event loop may have been
        closed, or a signal's exception may have kept its thread from calling ``leave``."""
        woken_at = self._woken_at
        return woken_at is not None and monotonic() > woken_at + self.request.holder.ttl

    def _join(self) -> str:
        """Has its ticket renewed, and returns the name under which it must line up."""
        store = self.request.store
        self._renewer = self._renewer or _renewers().setdefault(store, _SharedRenewer())
        self._renewer.add(self, store)
        return self._renewer.name


class _SharedRenewer:
    """The waiters at one store of one process, or under gevent and eventlet of one real thread. It
    has a thread only while it is needed."""

    def __init__(self) -> None:
        self.name = waiter_name()
        #: By token, in the order in which they joined.
        self.waiting: dict[str, WaitingRequest] = {}
        #: Held by the thread that serves the waiters. A second one fails to get it, and ends.
        self._serving = threading.Lock()
        #: The thread ends at this time, if no request is waiting.
        self._idle_until = 0.0

    def add(self, waiter: WaitingRequest, store: Store) -> None:
        """Has the waiter's ticket renewed, and starts the thread unless one is serving. A second
        call for one waiter does no harm."""
        self.waiting[waiter.token] = waiter
        if not self._serving.locked():
            threads.start_green(partial(self._run, store), "waiters")

    def end_if_idle(self) -> None:
        """Ends the thread now unless a request is waiting, and waits briefly for that."""
        self._idle_until = 0.0
        threads.wait_for_end(lambda: self._serving.locked() and not self.waiting)

    def _run(self, store: Store) -> None:
        """The thread's body. Waiters that join together may each start one, and only one serves."""
        # A waiter that joins just as this thread is ending finds the lock held, and starts no
        # thread. So ``waiting`` is read again after the lock has been released.
        while self.waiting and self._serving.acquire(blocking=False):
            try:
                with closing(store.for_background()) as own_store:
                    self._serve(own_store)
            except Exception as error:  # A bug must not leave the waiters without a thread.
                report.bug(error)
                time.sleep(RENEW_EVERY)
            finally:
                self._serving.release()

    def _serve(self, store: Store) -> None:
        """Subscribes, and serves the waiters until there has been none for ``_END_AFTER_IDLE``."""
        renewer = TicketRenewer[WaitingRequest](
            store,
            self.name,
            store.settings.ttl,
            can_take_turn=WaitingRequest.can_take_turn,
            renew_every=RENEW_EVERY,
        )
        with closing(renewer.wakeups):
            # These lined up before the subscription was made, and may have missed a wake-up.
            self._wake(self.waiting.copy())
            self._idle_until = monotonic() + _END_AFTER_IDLE
            while self.waiting or monotonic() < self._idle_until:
                self._renew_if_due(renewer)
                self._pass_on_wakeups(renewer)

    def _pass_on_wakeups(self, renewer: TicketRenewer[WaitingRequest]) -> None:
        """Reads the subscription for ``_READ_FOR`` seconds, and wakes each waiter at once."""
        read_until = monotonic() + _READ_FOR
        while (left := read_until - monotonic()) > 0:
            if self.waiting:
                self._idle_until = monotonic() + _END_AFTER_IDLE
            self._wake(token for token, _ in renewer.wakeups.wait(left))

    def _renew_if_due(self, renewer: TicketRenewer[WaitingRequest]) -> None:
        """Drops abandoned waiters, renews the others' tickets, and wakes those that should ask
        again."""
        waiters = self.waiting.copy().values()
        if waiters:  # Redis has one deadline for all of them, so the shortest lease decides.
            renewer.ticket_ttl = min(each.request.holder.ttl for each in waiters)
        if not renewer.is_due():
            return
        for waiter in waiters:
            if waiter.is_abandoned():
                self.waiting.pop(waiter.token, None)
                waiter.wake()  # If its owner is only slow, it joins again when it asks.
            elif not waiter.request.pause():
                waiter.wake()  # Its own timer is due. If it does not ask, it becomes abandoned.
        renewer.renew_only(self.waiting.copy().values())
        while renewer.to_ask_again:
            tokens, records = renewer.to_ask_again.popleft()
            self._wake(
                token
                for token, waiter in self.waiting.copy().items()
                if records is None or token in tokens or waiter.awaited in records
            )
        if not renewer.redis_down:
            self._wake(self._polling())

    def _polling(self) -> list[str]:
        """The tokens that must ask again after each renewal: see ``LockRequest.must_poll``. An
        event loop can have thousands in one line, and one request breaks a deadlock for the whole
        line. So of a loop's coroutines that Redis has answered, only the first in each line asks.
        """
        tokens = dict[object, str]()
        for token, waiter in self.waiting.copy().items():
            is_one_of_many = waiter.loop and waiter.request.verdict
            if waiter.request.must_poll():
                tokens.setdefault((waiter.loop, waiter.awaited) if is_one_of_many else token, token)
        return list(tokens.values())

    def _wake(self, tokens: Iterable[str]) -> None:
        for token in tokens:
            if waiter := self.waiting.get(token):
                waiter.wake()


_renewers_per_hub = threads.per_process(
    lambda: threads.per_hub(WeakKeyDictionary[Store, _SharedRenewer])
)


def _renewers() -> WeakKeyDictionary[Store, _SharedRenewer]:
    return _renewers_per_hub()()


def _end_idle_renewers() -> None:
    for renewer in list(_renewers().values()):
        renewer.end_if_idle()


threads.at_worker_end(_end_idle_renewers)

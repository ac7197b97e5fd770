"""One thread that stands in line for all the waiting coroutines of a process.

They share its name and its channel. One request keeps all their places, and tells it which of them
should ask again.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from ..runtime import threads
from ..store import Store, Unavailable, waiter_name
from ..store.verdicts import TicketRenewal
from .asking import Asking

_TICK = 0.05
#: Seconds without a waiting coroutine, after which the thread ends and closes its connections.
_LINGER = 5.0


@dataclass(eq=False)
class Sleeper:
    """A coroutine that waits for locks."""

    asking: Asking
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    #: Set when it should ask again.
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    listener: Listener | None = None

    def join(self) -> str:
        """Has it woken from now on, and gives the name to line up in. It may have to connect."""
        with _mutexes.setdefault(os.getpid(), threading.Lock()):
            key = os.getpid(), self.asking.store
            if key not in _listeners:
                _listeners[key] = Listener(self.asking.store)
            self.listener = _listeners[key]
            self.listener.sleepers[self.asking.holder.token] = self
        return self.listener.name

    def leave(self) -> None:
        if self.listener:
            self.listener.sleepers.pop(self.asking.holder.token, None)

    def wake(self) -> None:
        with suppress(RuntimeError):  # Its loop is closed.
            self.loop.call_soon_threadsafe(self.woken.set)

    @property
    def awaited(self) -> str | None:
        """The record in whose line it stands."""
        verdict = self.asking.verdict
        return self.asking.holder.records[verdict.lock - 1] if verdict else None


class Listener:
    def __init__(self, store: Store) -> None:
        self.name = waiter_name()
        #: By token.
        self.sleepers: dict[str, Sleeper] = {}
        self._key, self._store = (os.getpid(), store), store.for_background()
        self._wakeups = store.wakeups(self.name)
        self._epoch = store.server.born
        self._looked_at = self._tended_at = self._needed_at = self._checked_at = monotonic()
        #: Tokens that have a permit reserved, and no coroutine to take it.
        self._unwanted: set[str] = set()
        threading.Thread(target=self._run, name="singleton-listener", daemon=True).start()

    def _run(self) -> None:
        while not self._retires():
            threads.log_errors(self._listen)
        self._wakeups.close()

    def _retires(self) -> bool:
        if self.sleepers or monotonic() < self._needed_at + _LINGER:
            return False
        with _mutexes[os.getpid()]:
            return not self.sleepers and _listeners.pop(self._key) is self

    def _listen(self) -> None:
        for token, _ in self._wakeups.wait(_TICK):
            if sleeper := self.sleepers.get(token):
                sleeper.wake()
        now = monotonic()
        if now < self._checked_at + _TICK:
            return
        self._checked_at = now
        for sleeper in self.sleepers.copy().values():
            if sleeper.loop.is_closed():
                sleeper.leave()
        if not (sleepers := self.sleepers.copy()):
            self._tended_at = now  # It has no ticket that could lapse.
            return
        self._needed_at = now
        if now >= self._looked_at + min(each.asking.look_every for each in sleepers.values()):
            self._looked_at = now
            with suppress(Unavailable):
                self._tend(sleepers)

    def _tend(self, sleepers: dict[str, Sleeper]) -> None:
        holders = [each.asking.holder for each in sleepers.values()]
        awaited = {each.awaited for each in sleepers.values()}
        records = {record: record in awaited for each in holders for record in each.records}
        ticket_ttl, asked_at = min(holder.ttl for holder in holders), monotonic()
        standing = self._store.renew_tickets(self.name, records, ticket_ttl, self._unwanted)
        # Redis may have dropped every ticket, and a newcomer's would hide that.
        in_doubt = standing.epoch != self._epoch or monotonic() > self._tended_at + ticket_ttl
        self._epoch, self._tended_at = standing.epoch, asked_at
        for sleeper in sleepers.values() if in_doubt else _concerned(sleepers, standing):
            sleeper.wake()
        self._unwanted = {token for token, *_ in standing.reserved if not self._wants(token)}

    def _wants(self, token: str) -> bool:
        """A coroutine whose loop has stopped loses its turn, and asks again if the loop goes on."""
        sleeper = self.sleepers.get(token)
        return sleeper is not None and sleeper.loop.is_running()


def _concerned(sleepers: dict[str, Sleeper], standing: TicketRenewal) -> Iterable[Sleeper]:
    """Those that should ask again."""
    reserved = {token for token, _, is_only_kept in standing.reserved if not is_only_kept}
    # Only asking clears a stalled reservation or a crossing, and one can do that for a whole line.
    cleared = set()
    for token, sleeper in sleepers.items():
        verdict, record = sleeper.asking.verdict, sleeper.awaited
        if not verdict or token in reserved or record in standing.absent:
            yield sleeper
        elif (sleeper.asking.nested or verdict.crossed) and record not in cleared:
            cleared.add(record)
            yield sleeper


#: By process id, as a forked process has none of its parent's threads.
_listeners: dict[tuple[int, Store], Listener] = {}
_mutexes: dict[int, threading.Lock] = {}

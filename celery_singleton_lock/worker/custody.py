"""A job's message stays unacknowledged until the job is over, so that the broker brings it back if
this worker dies. This hides that from the prefetch window and from the broker's timeouts."""

from __future__ import annotations

import logging
import random
from collections import deque
from contextlib import suppress
from functools import partial
from time import monotonic

from ..config.headers import HEADER
from ..runtime import report, threads
from ..store import Store, Unavailable
from .brokers import Broker
from .request import WatchedRequest

#: Where a broker holds nothing, a job's message is kept for this many seconds. By then the job has
#: its locks, or has come back.
_BRIEFLY = 1.0
#: An acknowledgement has surely left this process after this many seconds.
_SENT_AFTER = 1.0
#: Where a broker holds nothing, a waiting message comes round again within this many seconds.
_LONGEST_PUT_OFF = 4


class Custody:
    def __init__(self, store: Store, broker: Broker, lease: float, *, fetches_ahead: bool) -> None:
        self._store, self._broker, self._lease = store, broker, lease
        self._fetches_ahead = fetches_ahead
        self._running: dict[str, WatchedRequest] = {}
        #: When each message that needs no marker any more was acknowledged, and its name.
        self._acknowledged: deque[tuple[float, str]] = deque()
        #: By token, the names of running messages that have a copy on the broker.
        self._minded: dict[str, str] = {}
        self._is_minding = False

    def start(self, request: WatchedRequest) -> None:
        self._running[request.token] = request
        if not self._fetches_ahead:  # Otherwise a short job is over before the room is needed.
            self._make_room(request)

    def stop(self, request: WatchedRequest) -> None:
        self._running.pop(request.token, None)
        if call := self._minded.pop(request.token, None):
            with suppress(Unavailable):
                self._store.mind({request.token: call}, lasts=0)

    def running(self) -> list[WatchedRequest]:
        """Those that the pool has accepted. They may not have their locks."""
        return list(self._running.values())

    def acknowledge(self, request: WatchedRequest) -> None:
        # Within half a lease nobody can have taken this worker for dead, and delivered a copy.
        is_recent = monotonic() - request.received_at < self._lease / 2
        is_alone = not (request.delivery_info["redelivered"] or request.header.get("put_offs"))
        call = request.header.get("call")
        if call and is_recent and is_alone and self._broker.has(request.message):
            self._acknowledged.append((monotonic(), call))
        self._broker.acknowledge(request.message)

    def put_off(self, request: WatchedRequest) -> bool:
        """For a broker that holds nothing. Returns whether the broker has taken it."""
        turns = request.header.get("put_offs", 0) + 1
        return self._publish_again(request, random.uniform(1, min(1 + turns, _LONGEST_PUT_OFF)))

    def tick(self) -> None:
        now, broker = monotonic(), self._broker
        for request in self.running():
            self._make_room(request)
            age = now - request.received_at
            if not broker.holds and age > _BRIEFLY and not request.task.acks_late:
                broker.acknowledge(request.message)
            elif broker.has(request.message) and age > broker.longest_hold:
                self._mind([request])
                self._publish_again(request)  # The copy waits, and runs if this worker dies.
        self.forget(before=now - _SENT_AFTER)

    def forget(self, before: float) -> None:
        """Deletes the markers of messages that were acknowledged before that time, in batches."""
        done = self._acknowledged
        if done and done[0][0] < before:
            calls = []
            while done and done[0][0] < before + _SENT_AFTER / 2:
                calls.append(done.popleft()[1])
            with suppress(Unavailable):
                self._store.forget(calls)

    def lose_connection(self) -> None:
        self._acknowledged.clear()  # The last of them may not have arrived.
        self._mind([r for r in self.running() if r.was_held and not self._broker.has(r.message)])

    def _mind(self, requests: list[WatchedRequest]) -> None:
        """Tells Redis, from now until they end, that this worker still answers for them."""
        deliveries = filter(None, (request.delivery() for request in requests))
        new = {delivery.holder.token: delivery.message.call for delivery in deliveries}
        self._minded.update(new)
        with suppress(Unavailable):
            self._store.mind(new, self._lease)
        if new and not self._is_minding:
            self._is_minding = True
            threads.repeat(partial(self._keep_minding, self._store.apart()))

    def _keep_minding(self, store: Store) -> float:
        with suppress(Unavailable):
            store.mind(self._minded.copy(), self._lease)
        return self._lease / 3

    def _make_room(self, request: WatchedRequest) -> None:
        if not request.task.acks_late:
            self._broker.set_aside(request.message)

    def _publish_again(self, request: WatchedRequest, countdown: float = 0) -> bool:
        if not (delivery := request.delivery()):
            return False
        header = delivery.header_now(put_offs=request.header.get("put_offs", 0) + 1)
        if self._broker.publish_again(request.message, {HEADER: header}, countdown):
            self._broker.acknowledge(request.message)
            return True
        message = "cannot be published again, and stays with this worker"
        report.about(logging.WARNING, "not_put_off", request.task, request.id, message)
        return False

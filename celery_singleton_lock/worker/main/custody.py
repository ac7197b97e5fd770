"""A job's message stays unacknowledged until the job is over, so that the broker brings it back if
this worker dies. This hides that from the prefetch window and from the broker's limits."""

from __future__ import annotations

import logging
import random
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from weakref import WeakSet

from ...config.headers import HEADER
from ...runtime import report, threads
from ...store import Store, Unavailable
from ..brokers import Broker
from .request import WatchedRequest

#: Where a broker holds nothing, a job's message is kept for this many seconds. By then the job has
#: its locks, or has come back.
_BRIEFLY = 1.0
#: Where a broker holds nothing, a waiting message comes round again within this many seconds.
_LONGEST_PUT_OFF = 4
#: Seconds between the requests for a confirmation of acknowledgements. One serves many jobs.
_CONFIRM_EVERY = 0.5
#: Seconds before a running job's message is copied again, if the broker did not take the copy.
_COPY_AGAIN = 5.0
#: Seconds between ticks during a shutdown.
_TICK = 0.2


class Custody:
    def __init__(self, store: Store, broker: Broker, lease: float, *, fetches_ahead: bool) -> None:
        self._store, self._broker, self._lease = store, broker, lease
        self._fetches_ahead = fetches_ahead
        self._running: dict[str, WatchedRequest] = {}
        #: The names of messages whose markers can go: first those whose acknowledgements have been
        #: sent, and then those whose acknowledgements the broker has confirmed.
        self._acknowledged, self._confirmed = deque[str](), deque[str]()
        self._confirm_at = 0.0
        #: By token, the names of running messages that have a copy on the broker.
        self._copied: dict[str, str] = {}
        #: The requests whose messages this worker has tried to copy. Their markers must stay.
        self._may_have_a_copy: WeakSet[WatchedRequest] = WeakSet()
        #: By token, the earliest time for the next try at a copy.
        self._copy_at: dict[str, float] = {}
        self._is_blocking_copies = self._ticks_itself = self._closed = False

    def start(self, request: WatchedRequest) -> None:
        self._running[request.token] = request
        if not self._fetches_ahead:  # Otherwise a short job is over before the room is needed.
            self._make_room(request)

    def stop(self, request: WatchedRequest) -> None:
        self._running.pop(request.token, None)
        self._copy_at.pop(request.token, None)
        if call := self._copied.pop(request.token, None):
            with suppress(Unavailable):
                self._store.block_copies({request.token: call}, lasts=0)

    def running(self) -> list[WatchedRequest]:
        """Those that the pool has accepted. They may not have their locks."""
        return list(self._running.values())

    def acknowledge(self, request: WatchedRequest) -> None:
        # Within half a lease nobody can have taken this worker for dead, and delivered a copy.
        is_recent = monotonic() - request.received_at < self._lease / 2
        is_copy = request.delivery_info["redelivered"] or request.header.get("put_offs")
        is_alone = not is_copy and request not in self._may_have_a_copy
        was_held = self._broker.has(request.message)
        self._broker.acknowledge(request.message)
        if (call := request.header.get("call")) and is_recent and is_alone and was_held:
            self._acknowledged.append(call)

    def put_off(self, request: WatchedRequest, otherwise: Callable[[], None]) -> None:
        """For a broker that holds nothing. It calls ``otherwise`` if the broker takes no copy."""
        turns = request.header.get("put_offs", 0) + 1
        countdown = random.uniform(1, min(1 + turns, _LONGEST_PUT_OFF))
        self._replace_with_copy(request, otherwise, countdown)

    def tick(self) -> None:
        now, broker = monotonic(), self._broker
        for request in self.running():
            self._make_room(request)
            age, message = now - request.received_at, request.message
            if not broker.holds and age > _BRIEFLY and not request.task.acks_late:
                broker.acknowledge(message)
            elif broker.has(message) and now > broker.may_hold_until(message, request.received_at):
                self._copy_running(request)
        if now >= self._confirm_at:
            self._confirm_at = now + _CONFIRM_EVERY
            self.request_confirmation()
        self._delete_markers()

    def request_confirmation(self) -> None:
        """A marker keeps a finished job's message from running again, should the broker not have
        heard its acknowledgement. So it is deleted only once the broker says that it has."""
        if calls := _take_all(self._acknowledged):
            self._broker.confirm_acknowledgements(partial(self._confirmed.extend, calls))

    def lose_connection(self) -> None:
        self._acknowledged.clear()  # The last of them may not have arrived.
        running = self.running()
        self._block_copies([r for r in running if r.was_held and not self._broker.has(r.message)])

    def tick_in_the_background(self) -> None:
        """Celery's loop has ended, and jobs may run on for longer than the broker holds them."""

        def tick_until_closed() -> None:
            while not self._closed:
                threads.log_errors(self.tick)
                time.sleep(_TICK)

        if self._running and not self._ticks_itself:
            self._ticks_itself = True
            threads.start(tick_until_closed, "custody")

    def close(self) -> None:
        """Call this after the broker's ``close``, which brings the last confirmations."""
        self._closed = True
        self._delete_markers()

    def _delete_markers(self) -> None:
        if calls := _take_all(self._confirmed):
            with suppress(Unavailable):
                self._store.delete_markers(calls)

    def _make_room(self, request: WatchedRequest) -> None:
        if not request.task.acks_late:
            self._broker.set_aside(request.message)

    # Copies of running jobs' messages. Each waits in line, and runs only if this worker dies.

    def _copy_running(self, request: WatchedRequest) -> None:
        def try_again_later() -> None:
            if request.token in self._running:
                self._copy_at[request.token] = monotonic() + _COPY_AGAIN

        if monotonic() >= self._copy_at.get(request.token, 0):
            self._copy_at[request.token] = float("inf")
            self._block_copies([request])
            self._replace_with_copy(request, try_again_later)

    def _block_copies(self, requests: list[WatchedRequest]) -> None:
        """Tells Redis, from now until these jobs end, that this worker will give their outcomes."""
        deliveries = filter(None, (request.delivery() for request in requests))
        new = {delivery.holder.token: delivery.message.call for delivery in deliveries}
        self._copied.update(new)
        with suppress(Unavailable):
            self._store.block_copies(new, self._lease)
        if new and not self._is_blocking_copies:
            self._is_blocking_copies, store = True, self._store.for_background()
            step = partial(self._keep_blocking_copies, store)
            threads.repeat(step, lambda: self._closed, name="copies", then=store.close)

    def _keep_blocking_copies(self, store: Store) -> float:
        with suppress(Unavailable):
            store.block_copies(self._copied.copy(), self._lease)
        return self._lease / 3

    def _replace_with_copy(
        self, request: WatchedRequest, otherwise: Callable[[], None], countdown: float = 0
    ) -> None:
        def conclude(is_confirmed: bool) -> None:
            if not is_confirmed:
                message = "cannot be published again, and stays with this worker"
                report.about(logging.WARNING, "not_put_off", request.task, request.id, message)
                otherwise()

        if not (delivery := request.delivery()):
            conclude(is_confirmed=False)
            return
        self._may_have_a_copy.add(request)
        header = delivery.header_now(put_offs=request.header.get("put_offs", 0) + 1)
        self._broker.replace_with_copy(request.message, {HEADER: header}, conclude, countdown)


def _take_all(calls: deque[str]) -> list[str]:
    """Other threads may be adding to them, or taking them too."""
    taken = []
    with suppress(IndexError):
        while calls:
            taken.append(calls.popleft())
    return taken

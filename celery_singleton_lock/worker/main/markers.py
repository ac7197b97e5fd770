"""Acknowledges messages, and deletes their markers from Redis once no copy of them can come.

A finished job leaves a marker, so that its message does not run again if the broker missed the
acknowledgement and delivers it a second time. Markers expire by themselves, but only after an hour
or more.
"""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from ...store import Store, Unavailable
from ..brokers import Broker, was_moved

if TYPE_CHECKING:
    from .request import SingletonRequest

#: Seconds between the times that the broker is asked to confirm all acknowledgements so far.
_CONFIRM_EVERY = 0.5


class MarkerCleanup:
    """Sends the acknowledgement of each ``SingletonRequest`` that ``Mover`` ends with one, and
    deletes its message's marker once the broker has confirmed that. It lasts as long as the worker.
    It never deletes the marker of a run, which followers need."""

    def __init__(self, store: Store, broker: Broker) -> None:
        self._store, self._broker = store, broker
        #: The names of messages whose acknowledgements have been sent to the broker.
        self._acknowledged = deque[str]()
        #: The names of messages whose acknowledgements it has confirmed. Their markers can go.
        self._confirmed = deque[str]()
        self._confirm_at = 0.0

    def acknowledge(self, request: SingletonRequest) -> None:
        """Acknowledges the message, and lists its marker for deletion unless a copy may exist. The
        marker is also left to expire on the plain path, and for a message without the library's
        header."""
        # Another worker requeues this one's messages if it is silent for a lease. That cannot have
        # happened to a message that arrived less than half a lease ago.
        is_recent = monotonic() - request.received_at < self._store.settings.ttl / 2
        # The original of a moved message comes back if its worker dies before acknowledging it.
        is_only_delivery = not (
            request.was_delivered_before or request.was_republished or was_moved(request.message)
        )
        is_held = self._broker.has(request.message)
        self._broker.acknowledge(request.message)
        if (name := request.header.get("call")) and is_recent and is_only_delivery and is_held:
            self._acknowledged.append(name)

    def tick(self) -> None:
        """Asks for a confirmation every ``_CONFIRM_EVERY``, and deletes the markers that have one.
        The drain's thread and the solo pool's thread call it too, while the loop cannot."""
        if (now := monotonic()) >= self._confirm_at:
            self._confirm_at = now + _CONFIRM_EVERY
            self.ask_for_confirmation()
        self.delete_confirmed()

    def ask_for_confirmation(self) -> None:
        """Asks the broker to say when it has carried out the acknowledgements that were sent. If it
        never does, their markers are left to expire."""
        if names := _take_all(self._acknowledged):
            self._broker.confirm_acknowledgements(partial(self._confirmed.extend, names))

    def delete_confirmed(self) -> None:
        """Runs delete_markers.lua for the messages whose acknowledgements are confirmed. If Redis
        is down, ``LoopStore`` sends that later."""
        if names := _take_all(self._confirmed):
            with suppress(Unavailable):
                self._store.delete_markers(names)

    def keep_unconfirmed(self) -> None:
        """Call it when the connection is lost. The last acknowledgements may have been lost with
        it, so those messages' markers are left to expire."""
        self._acknowledged.clear()


def _take_all(names: deque[str]) -> list[str]:
    """Empties the deque, while other threads may be adding to it or emptying it too."""
    taken = []
    with suppress(IndexError):
        while names:
            taken.append(names.popleft())
    return taken

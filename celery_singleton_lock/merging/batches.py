"""Tells a call when its message has reached the broker, also inside ``producer.batch()``.

In that block of kombu 5.7, a publish is only buffered, and an exception discards the buffer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..patches.batches import buffering_batch, wrap_batch

Callback = Callable[[], None]


class _BufferedCalls:
    """The calls whose messages one batch has yet to send."""

    def __init__(self, batch: Any) -> None:
        #: The ``on_sent`` and the ``on_unsent`` of each call.
        self.callbacks: list[tuple[Callback, Callback]] = []
        wrap_batch(batch, flush=self._flush_and_report, close=self._close_and_report)

    def _flush_and_report(self, flush: Callback) -> None:
        flush()
        callbacks, self.callbacks = self.callbacks, []
        for on_sent, _ in callbacks:
            on_sent()

    def _close_and_report(self, close: Callback) -> None:
        """Any call that is still here was discarded, or was part of a flush that failed."""
        callbacks, self.callbacks = self.callbacks, []
        try:
            close()
        finally:
            for _, on_unsent in callbacks:
                on_unsent()


def once_sent(producer: Any, on_sent: Callback, on_unsent: Callback) -> None:
    """Calls ``on_sent`` when the message that the producer has just published is on the broker.

    That is at once, unless a batch has buffered the message. If the batch ends without a successful
    flush, the broker may not have the message, and ``on_unsent`` is called instead.
    """
    if (batch := buffering_batch(producer)) is None:
        on_sent()
        return
    if not hasattr(batch, "singleton_calls"):
        batch.singleton_calls = _BufferedCalls(batch)
    batch.singleton_calls.callbacks.append((on_sent, on_unsent))

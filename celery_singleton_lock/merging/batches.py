"""In kombu 5.7's ``producer.batch()`` a publish is only buffered, and an exception discards it.

Kombu has no public way to ask for the open batch, or to hear how it ends.
``tests/merging/test_batches.py`` pins the private names that are used for that here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Callback = Callable[[], None]


class _Buffered:
    """The calls whose messages one batch has yet to send."""

    def __init__(self, batch: Any) -> None:
        self.calls: list[tuple[Callback, Callback]] = []
        self._flush, self._close = batch.flush, batch.close
        batch.flush, batch.close = self._flush_and_report, self._close_and_report

    def _flush_and_report(self) -> None:
        self._flush()
        calls, self.calls = self.calls, []
        for on_sent, _ in calls:
            on_sent()

    def _close_and_report(self) -> None:
        calls, self.calls = self.calls, []
        try:
            self._close()
        finally:
            for _, on_doubt in calls:
                on_doubt()


def once_sent(producer: Any, on_sent: Callback, on_doubt: Callback) -> None:
    """Calls ``on_sent`` when what the producer has published is on the broker: at once, unless a
    batch has buffered it. If the batch ends without a flush, calls ``on_doubt`` instead."""
    batch = getattr(getattr(producer, "_batch_local", None), "current", None)
    if batch is None or batch.immediate:  # Only some transports buffer.
        on_sent()
        return
    if not hasattr(batch, "singleton_calls"):
        batch.singleton_calls = _Buffered(batch)
    batch.singleton_calls.calls.append((on_sent, on_doubt))

"""The batch that kombu 5.7's ``producer.batch()`` keeps open."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from kombu import Producer

from . import patch
from .checks import expect_function_to_use

#: It is given the batch's own method, which it must call.
Wrapper = Callable[[Callable[[], None]], None]


@patch("Producer.batch")
def check_batches() -> None:
    """In a batch, kombu only buffers a message, and no other call may join that message until it
    has been sent. Kombu has no public way to ask for the open batch, or to hear how it ends. So the
    library reads the private ``_batch_local``, and wraps ``flush`` and ``close`` on that one batch.

    If kombu changes it: a buffered message counts as sent. If an exception then discards the batch,
    calls can join a job that has no message, until that message is a lease overdue.
    """
    if hasattr(Producer, "batch"):
        expect_function_to_use(Producer.__init__, "_batch_local")


def buffering_batch(producer: Any) -> Any:
    """Returns this thread's open batch, or None if the producer sends each message at once."""
    batch = getattr(getattr(producer, "_batch_local", None), "current", None)
    return None if batch is None or batch.immediate else batch  # Only some transports buffer.


def wrap_batch(batch: Any, *, flush: Wrapper, close: Wrapper) -> None:
    batch.flush, batch.close = partial(flush, batch.flush), partial(close, batch.close)

"""The order of a signal's receivers, and whose code they are."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from celery.utils.dispatch import Signal

from . import patch
from .checks import Changed, expect_attributes


@patch("Signal.receivers")
def check_receiver_list() -> None:
    """Celery calls receivers in the order of the undocumented list ``Signal.receivers``, and has no
    public way to read or change that order. The library releases a job's locks before the user's
    ``task_postrun`` receivers run, and reads a message after the user's ``before_task_publish``
    receivers have added their headers.

    If Celery changes it: calls and runs of singleton tasks raise an error where they use the list.
    """

    def receiver(**_: Any) -> None:
        pass

    signal = Signal()
    expect_attributes(signal, "receivers", "lock", "sender_receivers_cache")
    signal.connect(receiver)
    if list(receivers_of(signal)) != [receiver]:
        raise Changed("its entries have another form")


def receivers_of(signal: Signal) -> Iterator[Any]:
    """Yields each receiver, or None for one that has been garbage-collected."""
    for _, receiver in signal.receivers:
        yield receiver() if isinstance(receiver, weakref.ref) else receiver


def connect_first(signal: Signal, receiver: Callable[..., Any]) -> None:
    """Connects the receiver, once, ahead of all that the signal has now."""
    entries = signal.receivers
    signal.connect(receiver, weak=False)
    with signal.lock:
        # connect() may have made a new list. Celery's tracer keeps the list that it saw when it was
        # built, and sends the signal only if that list has entries. So the old list is kept.
        entries[:] = sorted(signal.receivers, key=lambda entry: entry[1] is not receiver)
        signal.receivers = entries
        signal.sender_receivers_cache.clear()


def connect_last(signal: Signal, receiver: Callable[..., Any]) -> None:
    """Connects the receiver behind all others. It does nothing if the receiver is last already."""
    if not signal.receivers or signal.receivers[-1][1] is not receiver:
        signal.disconnect(receiver)
        signal.connect(receiver, weak=False)


def wrapper_behind_proxy(function: Any) -> Any:
    """If ``function`` is a proxy of the wrapt library, returns the code that wraps the original.

    Such a proxy passes itself off as the original, so only its private ``_self_wrapper`` tells
    which package has wrapped a function. The library does not depend on wrapt, so there is no
    check. If wrapt renames it: a header that such a wrapper adds is seen only by the worker.
    """
    return getattr(function, "_self_wrapper", function)

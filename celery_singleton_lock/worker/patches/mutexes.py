"""The one private name of Python's own that the worker reads."""

from __future__ import annotations

import threading
from typing import Any

from ...patches.checks import expect_attributes
from . import patch


@patch("RLock._is_owned")
def check_mutexes() -> None:
    """A signal handler runs in the main thread, between two statements of whatever that was doing.
    A reentrant lock would let it into a half-made change, so it must ask whether its own thread
    holds the lock. Only the private ``_is_owned``, which ``threading.Condition`` uses, says so.

    If Python changes it: the worker takes the plain path, where it has no waiters to give back
    from a signal handler. A soft shutdown then logs an error, and goes on.
    """
    expect_attributes(threading.RLock(), "_is_owned")


def is_held_by_this_thread(mutex: Any) -> bool:
    """``mutex`` is a ``threading.RLock``. In a signal handler, ``SingletonStep`` asks this of the
    waiters' mutex and of the broker's, and gives back no waiter if its thread has either."""
    return bool(mutex._is_owned())

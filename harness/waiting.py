"""The one way to wait."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T],
    what: str | Callable[[], str] = "a condition",
    *,
    timeout: float = 30,
    interval: float = 0.02,
) -> T:
    """Return the first true value of ``condition()``, or raise ``TimeoutError``.

    ``what`` ends the sentence "waited 30 s for ...". A function is called only on failure.
    """
    deadline = time.monotonic() + timeout
    while True:
        # The clock is read first, so a pause after a false answer is followed by another look.
        is_last_look = time.monotonic() > deadline
        if value := condition():
            return value
        if is_last_look:
            raise TimeoutError(f"waited {timeout:g} s for {what() if callable(what) else what}")
        time.sleep(interval)

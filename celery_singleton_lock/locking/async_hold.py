"""Taking and releasing locks from a coroutine. Nothing here talks to Redis on the event loop.

A cancellation can come at any ``await``, and again while the first is being handled. So each step
that must happen, such as a release, is handed to a thread before the next ``await``. It then goes
on whatever becomes of the coroutine.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from ..errors import ConfigurationError
from ..runtime import green, threads
from . import executor
from .lease import Grant
from .lock_request import LockRequest
from .shared_renewer import WaitingRequest

#: The most seconds for which a cancelled coroutine waits for its locks to be freed. The limit keeps
#: a silent Redis from delaying the cancellation.
_WAIT_IF_CANCELLED = 0.25


async def wait_for(request: LockRequest) -> Grant:
    """Asks for the locks until they are granted. On any error, it withdraws the request."""
    if green.select_stops_hub():  # The greenlets that talk to Redis would never run.
        raise ConfigurationError(
            "async with hold() cannot work where gevent has patched sockets but not select: "
            "call gevent.monkey.patch_all() without select=False"
        )
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # The event loop is closed.
            loop.call_soon_threadsafe(woken.set)

    waiter, asked = WaitingRequest(request, wake, loop), None
    try:
        while True:
            woken.clear()
            asked = executor.submit(waiter.ask)
            if grant := await asyncio.wrap_future(asked):
                return grant
            timer = loop.call_later(request.pause(), woken.set)
            try:
                await woken.wait()
            finally:
                timer.cancel()
    except BaseException as error:
        await clean_up(partial(_withdraw, waiter, asked), error)
        raise


async def clean_up(step: Callable[[], object], error: BaseException | None) -> None:
    """Has a thread do ``step``, which no cancellation can stop, and waits for that if it may.

    ``error`` is the exception with which the coroutine is leaving ``hold()``, if any.
    """
    done = executor.submit(partial(threads.log_errors, step))
    if not isinstance(error, GeneratorExit):  # A coroutine that is being closed may not await.
        timeout = _WAIT_IF_CANCELLED if isinstance(error, asyncio.CancelledError) else None
        # Unlike `wait_for`, `wait` does not cancel the future when it times out or is cancelled.
        await asyncio.wait([asyncio.wrap_future(done)], timeout=timeout)


def _withdraw(waiter: WaitingRequest, asked: Future[Grant | None] | None) -> None:
    """Frees whatever the coroutine has in Redis. If its last ``ask`` is still running in another
    thread, this waits for it first, because that may yet be granted the locks."""
    # If gevent has not patched threads, to block on the future would stop the greenlet that asks.
    while asked and not (asked.cancel() or asked.done()):
        time.sleep(0.001)
    grant = asked.result() if asked and not (asked.cancelled() or asked.exception()) else None
    waiter.leave()
    if grant:
        grant.release()
    else:
        waiter.request.withdraw()

"""Taking and releasing locks from a coroutine. Nothing here talks to Redis on the event loop.

A cancellation can come at any ``await``, and again while the first is being handled. So each step
that must happen, such as a release, is handed to a thread before the next ``await``. It then goes
on whatever becomes of the coroutine.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from ..runtime import threads
from . import executor
from .lease import Grant
from .lock_request import LockRequest
from .waiting_coroutines import WaitingCoroutine

#: The most seconds for which a cancelled coroutine waits for its locks to be freed. The limit keeps
#: a silent Redis from delaying the cancellation.
_WAIT_IF_CANCELLED = 0.25


async def wait_for(request: LockRequest) -> Grant:
    """Asks for the locks until they are granted. On any error, it withdraws the request."""
    coroutine, asked = WaitingCoroutine(request), None
    try:
        while True:
            coroutine.woken.clear()
            asked = executor.submit(partial(_ask, coroutine))
            if grant := await asyncio.wrap_future(asked):
                return grant
            timer = coroutine.loop.call_later(request.pause(), coroutine.woken.set)
            try:
                await coroutine.woken.wait()
            finally:
                timer.cancel()
    except BaseException as error:
        await clean_up(partial(_withdraw, coroutine, asked), error)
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


def _ask(coroutine: WaitingCoroutine) -> Grant | None:
    if grant := coroutine.request.ask(coroutine.join):
        coroutine.leave()
    else:
        coroutine.note_verdict()
    return grant


def _withdraw(coroutine: WaitingCoroutine, asked: Future[Grant | None] | None) -> None:
    """Frees whatever the coroutine has in Redis. If its last ``_ask`` is still running in another
    thread, this waits for it first, because that may yet be granted the locks."""
    grant = asked.result() if asked and not (asked.cancel() or asked.exception()) else None
    coroutine.leave()
    if grant:
        grant.release()
    else:
        coroutine.request.withdraw()

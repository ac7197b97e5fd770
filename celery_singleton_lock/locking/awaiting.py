"""Taking and releasing locks from a coroutine. Nothing here talks to Redis on the event loop.

A cancellation can come at any ``await``, and again while the first is handled. So what must happen
is handed to a thread before the next ``await``, and goes on whatever becomes of the coroutine.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from ..runtime import threads
from . import runners
from .asking import Asking
from .lease import Grant
from .listener import Sleeper

#: Seconds for which a cancelled coroutine stays to see its locks freed. Redis may be silent.
_STAY = 0.25


async def wait_for(asking: Asking) -> Grant:
    sleeper, asked = Sleeper(asking), None
    try:
        while True:
            sleeper.woken.clear()
            asked = runners.submit(partial(_ask, sleeper))
            if grant := await asyncio.wrap_future(asked):
                return grant
            alarm = sleeper.loop.call_later(asking.pause(), sleeper.woken.set)
            try:
                await sleeper.woken.wait()
            finally:
                alarm.cancel()
    except BaseException as error:
        await see_through(partial(_withdraw, sleeper, asked), error)
        raise


async def see_through(step: Callable[[], object], error: BaseException | None) -> None:
    """Has a thread do the step. ``error`` is what the coroutine is leaving with."""
    done = runners.submit(partial(threads.log_errors, step))
    if not isinstance(error, GeneratorExit):  # A coroutine that is being closed may not await.
        timeout = _STAY if isinstance(error, asyncio.CancelledError) else None
        await asyncio.wait([asyncio.wrap_future(done)], timeout=timeout)  # It never cancels.


def _ask(sleeper: Sleeper) -> Grant | None:
    if grant := sleeper.asking.ask(sleeper.join):
        sleeper.leave()
    elif not sleeper.listener:  # Redis did not answer. The listener will notice when it does.
        sleeper.join()
    return grant


def _withdraw(sleeper: Sleeper, asked: Future[Grant | None] | None) -> None:
    """It waits for a request that is under way, as that may yet be granted."""
    grant = asked.result() if asked and not (asked.cancel() or asked.exception()) else None
    sleeper.leave()
    if grant:
        grant.release()
    else:
        sleeper.asking.withdraw()

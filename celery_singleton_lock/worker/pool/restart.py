"""Under ``on_duplicate="restart"``, a thread stops a running body when a newer call has come."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ...errors import JobReplaced
from ...locking.heartbeat import OwnStores
from ...locking.lease import Grant, grants
from ...runtime import threads
from ...store import Message, Unavailable

#: Seconds between polls of Redis. One request covers all of a process's jobs on one Redis.
_POLL_EVERY = 0.4


def can_restart(message: object) -> bool:
    """Whether a newer call may stop this message's run. It never stops a step of a workflow."""
    return isinstance(message, Message) and bool(
        message.policy.restarts and message.rank and not message.is_step
    )


def ensure_polling() -> None:
    """Starts this process's thread, unless it runs. Call it after the job has got its locks."""
    _thread().ensure_running()


def _restartable() -> list[Grant]:
    """The grants of this process's running jobs that can be restarted and are not yet stopping."""
    return [each for each in grants() if can_restart(each.note) and not each.stopped_by]


def _start_thread(until: Callable[[], bool]) -> None:
    stores = OwnStores()  # The thread has its own connections, since it is never a greenlet.
    threads.repeat(partial(_stop_replaced_jobs, stores), until, name="restart", then=stores.close)


def _stop_replaced_jobs(stores: OwnStores) -> float:
    """Asks Redis which running jobs have a newer call, and raises ``JobReplaced`` in those bodies.

    A body keeps its locks until it has stopped, and ``Attempt.run`` then drops its message as
    replaced. No job of a paused task is stopped (outranked.lua). It returns the seconds until the
    next poll.
    """
    running = _restartable()
    for store in {grant.store for grant in running}:
        on_this_store = [grant for grant in running if grant.store is store]
        messages = [grant.note for grant in on_this_store]
        with suppress(Unavailable):
            for index in stores.of(store).outranked(messages):
                on_this_store[index].stop(JobReplaced("a newer call of this job has come"))
    return _POLL_EVERY


_thread = threads.per_process(
    lambda: threads.OnDemandThread(_start_thread, lambda: bool(_restartable()))
)

"""A thread stops a running body when its job is cancelled, or under ``on_duplicate="restart"`` when
a newer call has come."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import cast

from billiard.process import current_process

from ...errors import JobReplaced
from ...locking import interrupt
from ...locking.heartbeat import OwnStores
from ...locking.lease import Grant, grants
from ...runtime import threads
from ...store import Message, Store, Unavailable, cancelling

#: Seconds between polls of Redis. One request covers all of a process's jobs on one Redis.
_POLL_EVERY = 0.4


class JobCancelled(JobReplaced):
    """Stops the body of a cancelled job. Users know it as ``JobReplaced``."""

    @classmethod
    def new(cls) -> JobCancelled:
        return cls("the job was cancelled")


def can_restart(message: object) -> bool:
    """Whether a newer call may stop this message's run. It never stops a step of a workflow."""
    return isinstance(message, Message) and bool(
        message.policy.restarts and message.rank and not message.is_step
    )


def ensure_polling() -> None:
    """Starts this process's thread, unless it runs. Call it after the job has got its locks."""
    _thread().ensure_running()


def _stoppable() -> list[Grant]:
    """The grants of this process's running jobs that are not yet stopping."""
    return [each for each in grants() if isinstance(each.note, Message) and not each.stopped_by]


def _start_thread(until: Callable[[], bool]) -> None:
    stores = OwnStores()  # The thread has its own connections, since it is never a greenlet.
    threads.repeat(partial(_poll, stores), until, name="stopping", then=stores.close)


def _poll(stores: OwnStores) -> float:
    """Asks Redis which running jobs are to stop, and raises ``JobReplaced`` in those bodies.

    A body keeps its locks until it has stopped, and ``Attempt.run`` then drops its message. No job
    of a paused task is restarted (outranked.lua). It returns the seconds until the next poll.
    """
    running, now = _stoppable(), monotonic()
    if hasattr(current_process(), "singleton_has_polling_parent"):  # See ``prepare_child``.
        may_be_cancelled = running if interrupt.was_signalled() else []
    else:  # A job that ends within one interval costs no request.
        may_be_cancelled = [each for each in running if now - each.started >= _POLL_EVERY]
    _stop(stores, may_be_cancelled, find_cancelled, JobCancelled.new)
    restartable = [each for each in running if can_restart(each.note) and not each.stopped_by]
    replaced = partial(JobReplaced, "a newer call of this job has come")
    _stop(stores, restartable, _find_outranked, replaced)
    return _POLL_EVERY


def find_cancelled(store: Store, running: list[Grant]) -> list[int]:
    asked = [
        cancelling.about_running(grant.holder, cast("Message", grant.note)) for grant in running
    ]
    return cancelling.find_cancelled(store, asked)


def _find_outranked(store: Store, running: list[Grant]) -> list[int]:
    return store.outranked([grant.note for grant in running])


def _stop(
    stores: OwnStores,
    running: list[Grant],
    find: Callable[[Store, list[Grant]], list[int]],
    make_error: Callable[[], JobReplaced],
) -> None:
    """Stops the jobs whose positions ``find`` returns, when it is given a store's grants."""
    for store in {grant.store for grant in running}:
        on_this_store = [grant for grant in running if grant.store is store]
        with suppress(Unavailable):
            for index in find(stores.of(store), on_this_store):
                on_this_store[index].stop(make_error())


_thread = threads.per_process(
    lambda: threads.OnDemandThread(_start_thread, lambda: bool(_stoppable()))
)

"""A thread stops a running body when its job is cancelled, or under ``on_duplicate="restart"`` when
a newer call has come.

The body is interrupted if it runs in a main thread or a greenlet. On the threads pool it learns of
it only when it checks its lease. Either way it keeps its locks until it has ended.
"""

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

#: Seconds between the thread's polls. Each asks about all of a process's jobs on one Redis at once:
#: one request for cancels, and one for "restart". A prefork child asks about cancels only after its
#: parent, which polls for all children, has signalled it.
_POLL_EVERY = 0.4


class JobCancelled(JobReplaced):
    """Stops the body of a cancelled job. It is not public: users catch it as ``JobReplaced``.
    ``Attempt`` tells the two apart, to end the message as cancelled and not as replaced."""

    @classmethod
    def new(cls) -> JobCancelled:
        """Makes the error with its one text, for ``_poll`` and ``Attempt.stop_if_cancelled``."""
        return cls("the job was cancelled")


def can_restart(message: object) -> bool:
    """Whether a newer call may stop this message's run: it has a rank under "restart", and is no
    step of a workflow. It does not say that such a call has come, and a cancel does not depend on
    it."""
    return isinstance(message, Message) and bool(
        message.policy.restarts and message.rank and not message.is_step
    )


def ensure_polling() -> None:
    """Starts this process's polling thread, unless it runs. ``Attempt`` calls this before every
    job's body, under any policy. The job must have its grant, as the thread ends when it finds
    none."""
    _thread().ensure_running()


def _jobs_not_told_to_stop() -> list[Grant]:
    """The grants of this process's jobs that have not been told to stop. A job's grant has its
    ``Message`` as ``note``. Those of ``hold()`` and direct calls have none, and are never stopped
    here."""
    return [each for each in grants() if isinstance(each.note, Message) and not each.stopped_by]


def _start_thread(until: Callable[[], bool]) -> None:
    """Starts the thread that repeats ``_poll``, and closes its connections once ``until`` is true.
    Only the ``OnDemandThread`` at the end of this file calls it."""
    stores = OwnStores()  # The thread has its own connections, since it is never a greenlet.
    threads.repeat(partial(_poll, stores), until, name="stopping", then=stores.close)


def _poll(stores: OwnStores) -> float:
    """Asks Redis which running jobs are cancelled or have a newer call, and tells them to stop.

    A body keeps its locks until it has stopped, and ``Attempt.run`` then drops its message. No job
    of a paused task is restarted (outranked.lua). It returns the seconds until the next poll.
    """
    running, now = _jobs_not_told_to_stop(), monotonic()
    # A prefork child (see ``startup.prepare_child``) asks about cancels only after its parent has
    # signalled it. It always asks about "restart" itself.
    if hasattr(current_process(), "singleton_has_polling_parent"):
        may_be_cancelled = running if interrupt.was_signalled() else []
    else:  # A job that ends within one interval costs no request about cancels.
        may_be_cancelled = [each for each in running if now - each.started >= _POLL_EVERY]
    _stop_those_found(stores, may_be_cancelled, find_cancelled, JobCancelled.new)
    restartable = [each for each in running if can_restart(each.note) and not each.stopped_by]
    replaced = partial(JobReplaced, "a newer call of this job has come")
    _stop_those_found(stores, restartable, _find_outranked, replaced)
    return _POLL_EVERY


def find_cancelled(store: Store, running: list[Grant]) -> list[int]:
    """The positions in ``running``, from 0, of the jobs that were cancelled, by themselves or with
    a job that spans their workflow. It makes one request, stops nothing, and raises ``Unavailable``
    if Redis is down. Both ``_poll`` and ``Attempt._is_cancelled`` call it."""
    asked = [
        cancelling.about_running(grant.holder, cast("Message", grant.note)) for grant in running
    ]
    return cancelling.find_cancelled(store, asked)


def _find_outranked(store: Store, running: list[Grant]) -> list[int]:
    """The positions in ``running``, from 0, of the jobs for which a newer call has been published
    under "restart", unless their task is paused. ``_poll`` passes only those that
    ``can_restart``."""
    return store.outranked([grant.note for grant in running])


def _stop_those_found(
    stores: OwnStores,
    running: list[Grant],
    find: Callable[[Store, list[Grant]], list[int]],
    make_error: Callable[[], JobReplaced],
) -> None:
    """Calls ``find`` once for each Redis, and stops the jobs at the positions that it returns.

    It only tells them to stop: it neither waits for them nor frees their locks. If a Redis is down,
    its jobs go on.
    """
    for store in {grant.store for grant in running}:
        on_this_store = [grant for grant in running if grant.store is store]
        with suppress(Unavailable):
            for index in find(stores.of(store), on_this_store):
                on_this_store[index].stop(make_error())


_thread = threads.per_process(
    lambda: threads.OnDemandThread(_start_thread, lambda: bool(_jobs_not_told_to_stop()))
)

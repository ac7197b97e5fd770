"""The first half of an attempt: ask Redis for a delivery's locks, and act on the verdict."""

from __future__ import annotations

import time
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn

from celery import states
from celery.exceptions import Ignore, SoftTimeLimitExceeded

from ...errors import ConfigurationError, JobLost, LockUnavailable
from ...locking import heartbeat
from ...locking.lease import Grant
from ...merging import shared_errors
from ...merging.requirements import shares_results
from ...runtime import report, tracing
from ...store import BadKey, Unavailable
from ...store.verdicts import (
    Cancelled,
    Copy,
    Follow,
    Granted,
    Joined,
    Lost,
    Replaced,
    TimedOut,
    Verdict,
    Wait,
)
from .. import cancelled
from ..main import merged

if TYPE_CHECKING:
    from celery.app.task import Context

    from ..delivery import Delivery

#: Seconds to sleep in the pool before each new request, while the job's own run is closing: it has
#: only to store its result and release. That is over sooner than a return to the main process would
#: be. After the last of these, the delivery waits as for any taken lock.
_PAUSES_FOR_CLOSING_RUN = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064)
#: Seconds between requests, if the main process cannot take the delivery back, as when a task's own
#: ``Strategy`` made the request. The delivery then occupies its pool slot, and has no ticket.
_PAUSE_IN_POOL_SLOT = 0.5


class MustWait(Ignore):
    """Ends an attempt that cannot start yet, and returns its request to the main process to wait.

    The cause may be any of ``Wait``'s, an outage of Redis included. Its ``args`` are this library's
    header, brought up to date, and that verdict. ``SingletonRequest.on_failure`` takes them, and
    keeps Celery from acknowledging the message. It is an ``Ignore``, so Celery stores no state.
    """


class Dropped(Ignore):
    """Ends an attempt whose message is a copy, or has been joined, replaced or cancelled.

    Celery takes it for an ``Ignore``, stores nothing, and the message is acknowledged. Its ``args``
    are for ``SingletonRequest._announce_drop``: the verdict, and whether a "task-started" event
    that the main process has delayed is still to be sent. That flag is true if a body was replaced
    or cancelled after its grant. ``Attempt._drop_if_superseded`` passes False, although its body
    ran.
    """


class Acquisition:
    """One attempt's requests to deliver.lua, until it has its locks or knows that it will not run.

    It never takes a ticket, which only the main process does. Nor does it release anything:
    ``Attempt.release`` does that, by the attributes below.
    """

    #: The locks, once Redis has granted them.
    grant: Grant | None = None
    #: Whether ``MustWait`` was raised. ``Attempt.release`` then tells Redis nothing, so the message
    #: keeps its claim and any ticket.
    has_gone_back = False
    #: Whether ``drop`` has ended the message as cancelled, before, during or after its body.
    #: ``Attempt.release`` then tells finish.lua "cancelled", which removes the notes of its name.
    is_cancelled = False
    #: If the delivery is a follower: the followed run's "status" and "result", as Celery has them.
    followed: dict[str, Any]

    def __init__(self, delivery: Delivery, request: Context) -> None:
        self._delivery, self._task, self._request = delivery, delivery.task, request

    def acquire(self) -> Grant | None:
        """Returns the grant, or None if the delivery is to take the outcome in ``followed``.

        It raises ``MustWait``, ``Dropped`` or ``JobLost`` if the delivery is to do neither,
        ``LockUnavailable`` once its ``lock_wait`` has passed, and ``ConfigurationError`` for a job
        that is a step of its own workflow. If Redis is down, the delivery waits, and does not fail.
        """
        if self._delivery.waits_for_itself:
            raise ConfigurationError(
                f"{self._task.name} is a step of its own workflow, and would wait for itself: "
                "give the step other arguments, or use retry()"
            )
        while True:
            try:
                return self._ask_until_decided()
            # A soft time limit is meant for the body, so one that falls here must not fail the job.
            # It counts as an outage. Any grant stops being renewed, and the same token asks again.
            except (Unavailable, SoftTimeLimitExceeded) as error:
                self.grant = None
                heartbeat.drop(self._delivery.holder.token)
                self._go_back_or_sleep(
                    Wait(cause="bad key" if isinstance(error, BadKey) else "outage")
                )

    def drop(self, verdict: Verdict) -> NoReturn:
        """Reports that the message gets no outcome from a body, and raises ``Dropped``.

        For ``Lost`` it raises ``JobLost`` instead, unless the backend has the job's outcome.
        ``Attempt.run`` calls this too, for a body that was stopped, or that has ended after a
        cancel. Only a replaced or cancelled call's ``REVOKED`` is stored here: the main process
        stores a joined one's. No lock is freed until ``Attempt.release``.
        """
        task, request = self._task, self._request
        if isinstance(verdict, Lost):
            self._fail_unless_outcome_is_stored(verdict)
            verdict = Copy()
        if isinstance(verdict, Copy):
            report.dropped_copy(task, request.id)
        elif isinstance(verdict, Joined):
            report.merged(task, request.id, verdict.id, verdict.trace)
        elif isinstance(verdict, Replaced):
            report.merged(task, request.id, None)
            merged.store(task, request, None)
        elif isinstance(verdict, Cancelled):
            self.is_cancelled = True
            report.cancelled(task, request.id)
            cancelled.store(task, request)
        raise Dropped(verdict, self.grant is not None)

    def _ask_until_decided(self) -> Grant | None:
        """Does the work of ``acquire``, which handles its ``Unavailable``. It asks again after a
        followed outcome that cannot be read, after a short sleep for a closing run, and after a
        sleep in a pool slot that it cannot leave. Every other verdict returns or raises."""
        delivery, pauses, must_run_itself = self._delivery, iter(_PAUSES_FOR_CLOSING_RUN), False
        while True:
            asked_at, verdict = monotonic(), delivery.ask(cannot_follow=must_run_itself)
            if isinstance(verdict, Granted):
                return self._make_grant(verdict, asked_at)
            if isinstance(verdict, Follow):
                if self._read_followed_outcome(verdict):
                    report.merged(self._task, self._request.id, verdict.id, verdict.trace)
                    return None
                must_run_itself = True
            elif isinstance(verdict, TimedOut):
                self._raise_lock_unavailable(verdict)
            elif not isinstance(verdict, Wait):
                self.drop(verdict)
            elif verdict.cause == "closing" and (pause := next(pauses, 0)):
                time.sleep(pause)
            else:
                self._go_back_or_sleep(verdict)

    def _make_grant(self, granted: Granted, asked_at: float) -> Grant:
        """Makes the ``Grant``, which the heartbeat renews from then on, and reports a recovery if
        an earlier delivery was cut off. The lease is counted from ``asked_at``, before the
        request."""
        delivery, task = self._delivery, self._task
        message = delivery.message
        # If Redis loses its data, the heartbeat restores the run from these fields of its permit.
        # They are the message's name, the run's name, and whether it stores a result.
        run = {"call": message.call, "gen": message.run_name, "stored": message.stores_result}
        self.grant = Grant(
            delivery.store, delivery.holder, granted, asked_at, task=task, run=run, note=message
        )
        if granted.dead_worker:
            report.recovered(task, self._request.id, granted.dead_worker, runs_again=True)
        return self.grant

    def _go_back_or_sleep(self, verdict: Wait) -> None:
        """Raises ``MustWait``. If the main process cannot take the delivery back, this sleeps in
        the pool slot and returns, and the caller asks Redis again."""
        delivery = self._delivery
        if delivery.pool_context.can_return:
            self.has_gone_back = True
            tracing.returns_to_wait(report.awaited(delivery.holder, verdict))
            raise MustWait(delivery.header_now(), verdict)
        with suppress(SoftTimeLimitExceeded):
            time.sleep(_PAUSE_IN_POOL_SLOT)

    def _raise_lock_unavailable(self, verdict: TimedOut) -> NoReturn:
        """Reports that ``lock_wait`` has passed, and raises an error that names what the job waited
        for. ``Attempt.acquire`` may turn that into a retry. deliver.lua has freed its permits and
        tickets."""
        delivery, task = self._delivery, self._task
        what = report.awaited(delivery.holder, Wait(verdict.lock, cause=verdict.cause))
        report.gave_up(task, self._request.id, what)
        limit = f"its lock_wait is {delivery.message.lock_wait:g} s"
        raise LockUnavailable(f"{task.name} gave up waiting for {what}: {limit}")

    def _read_followed_outcome(self, verdict: Follow) -> bool:
        """Sets ``followed``. It returns False if that run's outcome cannot be read, and the
        delivery then asks for its locks again, to run the body itself."""
        if verdict.error:  # The run has failed, and no result backend has its error.
            self.followed = shared_errors.as_task_meta(verdict.error)
        elif verdict.must_read:
            self.followed = self._read_result(verdict.id)
        else:  # The run has succeeded, and nothing needs its value.
            self.followed = {"status": states.SUCCESS, "result": None}
        return self.followed["status"] in (states.SUCCESS, states.FAILURE)

    def _fail_unless_outcome_is_stored(self, lost: Lost) -> None:
        """Raises ``JobLost``, unless the dead worker had stored the job's outcome and died only
        before it could release. That outcome must not be overwritten, so the message is then
        dropped as a copy."""
        task, task_id = self._task, self._request.id
        if shares_results(task) and self._read_result(task_id)["status"] in states.READY_STATES:
            return
        report.recovered(task, task_id, lost.worker, runs_again=False)
        times = f" That was try number {lost.tries}." if lost.tries > 1 else ""
        raise JobLost(f"The job was cut off on the worker {lost.worker}.{times}")

    def _read_result(self, task_id: str) -> dict[str, Any]:
        """Returns what the result backend has for the id, or ``PENDING`` if the backend fails.

        Both callers can go on without the result: one runs the body, the other raises ``JobLost``.
        """
        try:
            return dict(self._task.backend.get_task_meta(task_id, cache=False))
        except SoftTimeLimitExceeded:
            raise
        except Exception:
            return {"status": states.PENDING}

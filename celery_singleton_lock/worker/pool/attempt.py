"""One delivery's turn in the pool: get its locks (``acquisition.py``), run its body, release."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import states
from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded

from ...config.headers import HEADER
from ...errors import LockUnavailable
from ...locking import interrupt, lease
from ...locking.lease import Grant
from ...merging import parent, shared_errors
from ...merging.requirements import shares_results
from ...runtime import report
from ...store import Outcome, Unavailable
from ...store.verdicts import Cancelled, Copy, Replaced
from ..delivery import Delivery, ignores_result
from . import stopping, workflows
from .acquisition import Acquisition, Dropped, MustWait
from .giving_up import raise_through_autoretry

if TYPE_CHECKING:
    from celery import Task
    from celery.app.task import Context

__all__ = ["Attempt", "Dropped", "MustWait", "track_started"]

#: What finish.lua is told, by the state that Celery gave the task. "discarded" ends the run and
#: leaves no outcome for followers. Celery gives no state to a task that an exit has cut off.
#: ``release`` and ``_end_run`` make exceptions, as for a ``Reject`` that requeues.
_OUTCOMES: dict[str | None, Outcome] = {
    states.SUCCESS: "succeeded",
    states.FAILURE: "failed",
    states.IGNORED: "ignored",
    states.RETRY: "discarded",
    states.REJECTED: "discarded",
    None: "died",
}


def track_started(task: Task, request: Context) -> None:
    """Stores ``STARTED`` if the task has ``track_started``, and the call does not ignore its
    result.

    ``BaseTask`` keeps Celery from doing that, because Celery would also do it for a delivery that
    only waits or is dropped. This is called after the grant, or by ``hooks.begin`` for a task that
    takes no lock.
    """
    if task.singleton_tracks_started and not ignores_result(task, request):
        meta = {"pid": os.getpid(), "hostname": request.hostname}
        task.backend.store_result(request.id, meta, states.STARTED, request=request)


class Attempt:
    """One turn in the pool of a delivery that takes locks. A request that waited gets a new one.

    ``hooks.begin`` makes it, and stores it as ``request.singleton_attempt``. The task then calls
    ``acquire``, and ``run`` or ``follow``. ``hooks.py`` calls ``release``, whichever way those end.
    A direct call and ``apply()`` have none.
    """

    #: Whether this worker was taken for dead, and another delivery of the message went on instead.
    #: This is found out only after the body has run, by ``_drop_if_superseded``.
    _is_superseded = False
    #: Whether ``before_start`` or the body is running. A hook such as ``on_failure`` can call
    #: ``retry()`` after that, and ``stop_if_cancelled`` must not raise there.
    _is_in_body = False
    #: Whether the body has returned a value. The task can still fail after that.
    _has_returned = False
    #: Whether Celery had a callback or a next step to send when the body returned. The request
    #: cannot show that later, because Celery 5.5 takes a step off the chain before it sends it.
    _had_to_send = False
    #: Whether the body has added to its workflow, or cut it short. Followers must then run the body
    #: themselves, because taking its outcome would not make that change to their own workflows.
    #: ``SingletonTask.add_to_chord`` sets this too.
    changed_workflow = False

    def __init__(self, task: Task, request: Context) -> None:
        self._task, self._request = task, request
        self._options = task.singleton_options
        self._delivery = Delivery(task, request, in_pool=True)
        self._acquisition = Acquisition(self._delivery, request)

    @property
    def is_errback(self) -> bool:
        """Whether the message is an errback's call, which was sent as a message because its lock
        was taken. ``errbacks.py`` has packed its arguments, and the task unpacks them for the
        body."""
        return self._delivery.header.get("errback", False)

    def acquire(self) -> Grant | None:
        """Returns the grant for ``run``, or None if the delivery is to ``follow`` another run.

        It raises ``MustWait``, ``Dropped`` or ``JobLost`` if the delivery is to do neither, and
        ``LockUnavailable`` or ``Retry`` once its ``lock_wait`` has passed.
        """
        try:
            return self._acquisition.acquire()
        except LockUnavailable as error:
            self._update_header()
            raise_through_autoretry(self._task, error)

    def _update_header(self) -> None:
        """Writes the job, the run and the rank that the message has by now into the request's
        header, if they have changed. ``retry()`` sends that header, and the retry has to continue
        this run. It is called before the body, and before ``autoretry_for`` can retry a
        ``LockUnavailable``."""
        if not self._delivery.is_as_sent:
            setattr(self._request, HEADER, self._delivery.header_now())

    @property
    def followed_state(self) -> str:
        """``SUCCESS`` or ``FAILURE``, as the followed run has ended. It can be read only after
        ``acquire`` has returned None. The task copies it to ``Trace.followed_state``, for its
        hooks."""
        return str(self._acquisition.followed["status"])

    def follow(self) -> Any:
        """Returns the value of the run that this delivery follows, or raises that run's error.

        It waits for nothing, as ``acquire`` has read the outcome. Celery takes it for this task's
        own, stores it, and goes on with the workflow. The value is None if nothing needs it.
        """
        result = self._acquisition.followed["result"]
        if self.followed_state == states.FAILURE:
            raise self._task.backend.exception_to_python(result)
        return result

    def run(self, grant: Grant, body: Callable[[], Any]) -> Any:
        """Runs ``before_start`` and the body under the grant. The locks stay held until
        ``release``.

        It raises ``Dropped`` in place of the body's outcome if the body was stopped, if the job
        turns out to be cancelled, or if another delivery of the message has taken over.
        """
        lease.enter(grant)
        parent.note_start(grant)
        self._update_header()
        links_before, has_outcome = self._workflow_links(), True
        is_cut_off, self._is_in_body = False, True
        try:
            value = self._call_body(grant, body)
            self._has_returned = True
            self._had_to_send = bool(self._request.chain or self._request.callbacks)
            return value
        except (Retry, Ignore):
            # Celery stores no outcome for these, so the run is not marked as closing below. For a
            # retry under a policy that merges, claim.lua has done that as it was published.
            has_outcome = False
            raise
        except Exception:  # This keeps ordinary errors from the last clause.
            raise
        except (SystemExit, KeyboardInterrupt):
            is_cut_off = True
            raise
        except BaseException:  # JobReplaced, or a group in which asyncio.TaskGroup has wrapped it.
            if grant.stopped_by:
                is_cancelled = isinstance(grant.stopped_by, stopping.JobCancelled)
                self._acquisition.drop(Cancelled() if is_cancelled else Replaced())
            is_cut_off = True
            raise
        finally:
            self._is_in_body = False
            grant.trace_loss()  # After a retry, a tracer's span may end before the release.
            self.changed_workflow |= links_before != self._workflow_links()
            if grant.run:  # If Redis loses its data now, it is restored as closing ("sealed").
                grant.run["sealed"] = True
            # A cancelled job's value or error is replaced by ``Dropped``, but an exit is not.
            if has_outcome and self._close_run(grant) and not is_cut_off:
                self._acquisition.drop(Cancelled())

    def stop_if_cancelled(self) -> None:
        """Raises ``JobCancelled`` in a body that is about to send its retry or its replacement, if
        its job was cancelled. That message would go on under the job's task id.

        It asks Redis, since the polling thread may not know yet. It does nothing outside the body,
        as for a ``retry()`` in ``on_failure``.
        """
        grant = self._acquisition.grant
        if grant and self._is_in_body and self._is_cancelled(grant):
            grant.stopped_by = stopping.JobCancelled.new()
            grant.cancel_interruption()
            raise grant.stopped_by

    def _is_cancelled(self, grant: Grant) -> bool:
        """Whether this job, or one that spans its workflow, was cancelled. It asks Redis unless the
        body has been told to stop for that already, and says False if Redis is down. It stops
        nothing, and does not count a newer call under "restart"."""
        if isinstance(grant.stopped_by, stopping.JobCancelled):
            return True
        with suppress(Unavailable):
            return bool(stopping.find_cancelled(grant.store, [grant]))
        return False

    def replace(self, workflow: Any, send: Callable[[Any], Any]) -> Any:
        """Does the body's ``self.replace(workflow)``, unless the job was cancelled. ``send`` is
        Celery's own ``replace``. Only with ``spans_workflow`` does the job keep its locks for the
        workflow. Otherwise they are released as after any ``Ignore``."""
        self.stop_if_cancelled()
        grant = self._acquisition.grant
        if not (grant and self._options.spans_workflow):
            return send(workflow)
        return workflows.replace(self._task, grant, self._delivery.message, workflow, send)

    def release(self, state: str | None, value: object) -> None:
        """Tells Redis how the delivery ended, and frees its locks.

        ``state`` is the state that Celery gave the task, and ``value`` its result or exception.
        Nothing is freed after ``MustWait``, and finish.lua leaves the locks of a job whose spanned
        workflow goes on. If Redis is down, this does not raise: the heartbeat's thread repeats the
        call.
        """
        delivery, grant = self._delivery, self._acquisition.grant
        if self._acquisition.has_gone_back:
            return
        outcome = _OUTCOMES.get(state, "discarded")
        # Without acks_late the message is acknowledged already, and cannot be requeued.
        if isinstance(value, Reject) and value.requeue and self._task.acks_late:
            outcome = "requeued"
        if self._acquisition.is_cancelled and outcome != "died":
            outcome = "cancelled"
        if not grant:  # No body has run, so there is no outcome that a follower could take.
            outcome = outcome if outcome in ("died", "requeued", "cancelled") else "discarded"
            end = partial(delivery.end, outcome=outcome)
            lease.release(delivery.store, end, delivery.holder.token)
        elif self._is_superseded:  # The other delivery ends the run. This one only frees permits.
            lease.leave(grant)
            grant.release()
        else:
            self._end_run(grant, outcome, value)

    def _end_run(self, grant: Grant, outcome: Outcome, value: object) -> None:
        """Runs finish.lua for a delivery that had its locks, which ends its run and frees them.

        Followers may take the outcome (``followable``) unless the body raised ``Ignore`` or changed
        its workflow, or that workflow could not go on. They can read it (``readable``) if it is
        stored in a backend that all callers share, which rpc:// is not.
        """
        delivery, task = self._delivery, self._task
        # A body that failed after it lost its locks probably failed for that reason. Its followers
        # should run, and not share that failure.
        if grant.ended and outcome == "failed":
            outcome = "discarded"
        is_stored = delivery.message.stores_result or (
            outcome == "failed" and task.store_errors_even_if_ignored
        )
        followable = not (
            outcome == "ignored" or self.changed_workflow or self._could_not_go_on(outcome)
        )
        readable = is_stored and shares_results(task)
        end = partial(delivery.end, outcome=outcome, followable=followable, readable=readable)
        if outcome == "failed" and not readable and delivery.message.policy.merges:
            # Followers cannot read this error from the result backend, so Redis carries it to them.
            end = partial(end, error=shared_errors.pack(task, value))
        lease.leave(grant)
        grant.release(end)

    def _could_not_go_on(self, outcome: Outcome) -> bool:
        """Whether the task fails although its body has returned, and it had a callback or a next
        step to send. That failure is this call's own, as a follower has other steps.

        For some errors Celery stores the failure only after the release, and its state still says
        ``SUCCESS``. The error is then being raised through the release.
        """
        return self._had_to_send and (outcome == "failed" or sys.exc_info()[1] is not None)

    def _call_body(self, grant: Grant, body: Callable[[], Any]) -> Any:
        """Stores ``STARTED``, and calls the body so that a lost lock, a newer call or a cancel can
        interrupt it. A body on the threads pool is never interrupted, and has to check its lease.

        It raises ``Dropped`` in place of the body's value or error, if another delivery of the
        message has taken over. That is not checked after ``Retry``, ``Ignore`` or ``Reject``.
        """
        try:
            track_started(self._task, self._request)
            stopping.ensure_polling()
            value = interrupt.call(grant, body, interrupts=self._options.interrupts, is_job=True)
            self._drop_if_superseded(grant)
            return value
        except (Retry, Ignore, Reject):
            raise
        except Exception:
            self._drop_if_superseded(grant)
            raise

    def _drop_if_superseded(self, grant: Grant) -> None:
        """Raises ``Dropped`` if the body has lost its locks, and its message has gone on elsewhere.

        A worker that cannot reach Redis is taken for dead, and the broker delivers its messages
        again. A task id must get only one outcome, so keep_outcome.lua decides which delivery
        stores it. If Redis cannot answer, this one does. A body that still has its locks costs no
        request.
        """
        delivery = self._delivery
        try:
            if not grant.held and grant.ended:
                self._is_superseded = not delivery.store.keep_outcome(
                    delivery.holder, delivery.message
                )
        except (Unavailable, SoftTimeLimitExceeded):
            pass
        if self._is_superseded:
            report.dropped_copy(self._task, self._request.id)
            # The body has run, but False drops its "task-started" if that is still withheld. The
            # other delivery reports the task's outcome, so this start would have no end. ``Copy``
            # is the verdict, and not the class in brokers/copies.py: nothing is published.
            raise Dropped(Copy(), False)

    def _workflow_links(self) -> list[Any]:
        """Returns a shallow copy of the request's chain, callbacks, errbacks and chord. ``run``
        compares those from before and after the body, to set ``changed_workflow``. Of the chord, a
        dict, only the keys are compared."""
        request = self._request
        parts = (request.chain, request.callbacks, request.errbacks, request.chord)
        return [list(part) if part else None for part in parts] if any(parts) else []

    def _close_run(self, grant: Grant) -> bool:
        """Marks the run as "closing" in Redis, if anyone can see its outcome before the release.
        Returns whether the job was cancelled, in which case ``run`` drops that outcome. A cancel
        goes unnoticed here if no request is made, or if Redis is down.

        Celery stores the result and sends callbacks before any hook can release the locks. A caller
        who has seen that outcome and calls again must get a new run. So that call must neither join
        this run, nor give up on its locks because of ``lock_wait``. A task that neither merges
        calls nor has a ``lock_wait`` saves the request. Only after a success do calls still join,
        for the rest of ``min_interval``. The locks stay held.
        """
        if self._acquisition.is_cancelled:  # The body was stopped, and is being dropped already.
            return False
        delivery, message, request = self._delivery, self._delivery.message, self._request
        is_cancelled = isinstance(grant.stopped_by, stopping.JobCancelled)
        may_give_up = message.lock_wait is not None
        needs_mark = message.policy.merges or may_give_up
        # If this fails, the release ends the run a moment later. A soft time limit is meant for the
        # body, which has ended, so it must not fail the job.
        with suppress(Unavailable, SoftTimeLimitExceeded):
            if needs_mark and self._is_outcome_visible():
                interval = message.min_interval if self._has_returned else 0
                is_cancelled |= delivery.store.mark_closing(delivery.holder, interval, may_give_up)
            # Where mark_closing.lua does not run, as under "wait", Redis is asked about a cancel
            # only if a next step would be sent. A step of a spanned workflow asks under every
            # policy: it is cancelled with the spanning job, which its own permit does not show.
            has_successor = request.chain or request.callbacks or request.chord
            if message.spanned_by or (has_successor and not needs_mark):
                is_cancelled = is_cancelled or self._is_cancelled(grant)
        return is_cancelled

    def _is_outcome_visible(self) -> bool:
        """Whether anyone can learn of the outcome before the locks are released: from a stored
        result or error, or from a callback, an errback or a next step. If not, ``_close_run`` saves
        its request, and calls may join the run until the release. Signals and events do not
        count."""
        request = self._request
        if not self._has_returned and (request.errbacks or self._task.store_errors_even_if_ignored):
            return True
        return bool(self._delivery.message.requires or request.callbacks or request.chain)

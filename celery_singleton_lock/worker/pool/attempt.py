"""One delivery in the pool: it runs, follows another run, goes back to wait, or is dropped."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn

from celery import states
from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded

from ...config.headers import HEADER
from ...errors import ConfigurationError, JobLost
from ...locking import heartbeat, interrupt, lease
from ...locking.lease import Grant
from ...merging import parent
from ...merging.wants import shares_results
from ...runtime import report, tracing
from ...store import BadKey, Outcome, Unavailable
from ...store.verdicts import Copy, Follow, Granted, Joined, Lost, Replaced, Verdict, Wait
from ..delivery import Delivery, ignores_result
from ..main import merged
from . import restart, workflows

if TYPE_CHECKING:
    from celery import Task
    from celery.app.task import Context

#: By the state that Celery gives an attempt. It gives none to one that was cut off.
_OUTCOMES: dict[str | None, Outcome] = {
    states.SUCCESS: "succeeded",
    states.FAILURE: "failed",
    states.IGNORED: "ignored",
    states.RETRY: "void",
    states.REJECTED: "void",
    None: "died",
}
#: Seconds between tries at a lock whose holder has only to store its result and release.
_SHORT_WAITS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064)
#: Seconds between tries, for a message that has to wait in its pool slot.
_LONG_WAIT = 0.5


class MustWait(Ignore):
    """Takes a request back to the main process, with its header as that is now."""


class Dropped(Ignore):
    """Tells the main process the verdict that ends a message, and whether its body had begun."""


def track_started(task: Task, request: Context) -> None:
    if task.singleton_tracks_started and not ignores_result(task, request):
        meta = {"pid": os.getpid(), "hostname": request.hostname}
        task.backend.store_result(request.id, meta, states.STARTED, request=request)


class Attempt:
    _grant: Grant | None = None
    _has_gone_back = _is_superseded = False
    #: The stored result of the run that it follows.
    _followed: dict[str, Any]
    #: Whether its body has added to its workflow, or cut it short. A follower's would not change.
    changed_workflow = False

    def __init__(self, task: Task, request: Context) -> None:
        self._task, self._request = task, request
        self._options = task.singleton_options
        self._delivery = Delivery(task, request, in_pool=True)

    @property
    def is_errback(self) -> bool:
        return self._delivery.header.get("errback", False)

    def acquire(self) -> Grant | None:
        """None if it is to follow a run. It raises if it must wait, is dropped, or was lost."""
        if self._delivery.waits_for_itself:
            raise ConfigurationError(
                f"{self._task.name} is a step of its own workflow, and would wait for itself: "
                "give the step other arguments, or use retry()"
            )
        while True:
            try:
                return self._acquire()
            except (Unavailable, SoftTimeLimitExceeded) as error:  # That limit is for a body.
                self._grant = None
                heartbeat.drop(self._delivery.holder.token)
                self._wait(Wait(cause="bad key" if isinstance(error, BadKey) else "outage"))

    def run(self, grant: Grant, body: Callable[[], Any]) -> Any:
        lease.enter(grant)
        parent.note_start(grant)
        if not self._delivery.is_as_sent:  # A retry carries the header on.
            setattr(self._request, HEADER, self._delivery.header_now())
        workflow, succeeded, is_closed = self._workflow(), False, False
        try:
            track_started(self._task, self._request)
            if restarts := restart.can_restart(self._delivery.message):
                restart.ensure_polling()
            interrupts = self._options.interrupts
            value = interrupt.call(grant, body, interrupts=interrupts, restarts=restarts)
            self._heed_successor(grant)
            succeeded = True
            return value
        except (Retry, Ignore):
            is_closed = True  # Its retry has closed the run, or it shows no outcome.
            raise
        except Exception as error:
            if not isinstance(error, Reject):
                self._heed_successor(grant)
            raise
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException:  # An asyncio.TaskGroup, for one, wraps JobReplaced in another.
            if grant.stopped_by:
                self._drop(Replaced())
            raise
        finally:
            grant.trace_loss()  # After a retry, the span may end before the release.
            self.changed_workflow |= workflow != self._workflow()
            if grant.run:
                grant.run["sealed"] = True
            if self._delivery.message.policy.merges and not is_closed and self._shows(succeeded):
                self._seal(succeeded)

    def _heed_successor(self, grant: Grant) -> None:
        """If this worker was taken for dead, the message may have got its outcome elsewhere."""
        delivery = self._delivery
        with suppress(Unavailable, SoftTimeLimitExceeded):
            if not grant.held and grant.ended:
                self._is_superseded = not delivery.store.keep_outcome(
                    delivery.holder, delivery.message
                )
        if self._is_superseded:
            report.dropped_copy(self._task, self._request.id)
            raise Dropped(Copy(), False)

    def replace(self, workflow: Any, send: Callable[[Any], Any]) -> Any:
        if not (self._grant and self._options.spans_workflow):
            return send(workflow)
        return workflows.replace(self._task, self._grant, self._delivery.message, workflow, send)

    @property
    def followed_state(self) -> str:
        return str(self._followed["status"])

    def follow(self) -> Any:
        if self._followed["status"] == states.FAILURE:
            raise self._task.backend.exception_to_python(self._followed["result"])
        return self._followed["result"]

    def release(self, state: str | None, value: object) -> None:
        delivery, grant, task = self._delivery, self._grant, self._task
        if self._has_gone_back:
            return
        outcome = _OUTCOMES.get(state, "void")
        if isinstance(value, Reject) and value.requeue and task.acks_late:  # Else it is lost.
            outcome = "requeued"
        if not grant:
            outcome = outcome if outcome in ("died", "requeued") else "void"
            lease.release(
                delivery.store, partial(delivery.end, outcome=outcome), delivery.holder.token
            )
            return
        if self._is_superseded:  # The message and its run are the other delivery's to end.
            lease.leave(grant)
            grant.release()
            return
        if grant.ended and outcome == "failed":  # The lost lock has failed it, not its work.
            outcome = "void"
        kept = delivery.message.stores or (
            outcome == "failed" and task.store_errors_even_if_ignored
        )
        followable = outcome != "ignored" and not self.changed_workflow
        readable = kept and shares_results(task)
        lease.leave(grant)
        grant.release(
            partial(delivery.end, outcome=outcome, followable=followable, readable=readable)
        )

    def _acquire(self) -> Grant | None:
        delivery, short_waits, alone = self._delivery, iter(_SHORT_WAITS), False
        while True:
            asked_at, verdict = monotonic(), delivery.ask(alone=alone)
            if isinstance(verdict, Granted):
                return self._start(verdict, asked_at)
            if isinstance(verdict, Follow):
                if self._can_follow(verdict):
                    report.merged(self._task, self._request.id, verdict.id, verdict.trace)
                    return None
                alone = True
            elif not isinstance(verdict, Wait):
                self._drop(verdict)
            elif verdict.cause == "closing" and (pause := next(short_waits, 0)):
                time.sleep(pause)
            else:
                self._wait(verdict)

    def _start(self, granted: Granted, asked_at: float) -> Grant:
        delivery, task = self._delivery, self._task
        message = delivery.message
        run = {"call": message.call, "gen": message.gen, "stored": message.stores}
        self._grant = Grant(
            delivery.store, delivery.holder, granted, asked_at, task=task, run=run, note=message
        )
        if granted.dead_worker:
            report.recovered(task, self._request.id, granted.dead_worker, runs_again=True)
        return self._grant

    def _stored(self, task_id: str) -> dict[str, Any]:
        """Whatever the backend's trouble, there is an answer that needs no result."""
        try:
            return dict(self._task.backend.get_task_meta(task_id, cache=False))
        except SoftTimeLimitExceeded:
            raise
        except Exception:
            return {"status": states.PENDING}

    def _can_follow(self, verdict: Follow) -> bool:
        unread = {"status": states.SUCCESS, "result": None}
        self._followed = self._stored(verdict.id) if verdict.must_read else unread
        return self._followed["status"] in (states.SUCCESS, states.FAILURE)

    def _drop(self, verdict: Verdict) -> NoReturn:
        task, request = self._task, self._request
        if isinstance(verdict, Lost):
            # The worker may have died between storing the outcome and releasing.
            if (
                not shares_results(task)
                or self._stored(request.id)["status"] not in states.READY_STATES
            ):
                report.recovered(task, request.id, verdict.worker, runs_again=False)
                times = f" That was try number {verdict.tries}." if verdict.tries > 1 else ""
                raise JobLost(f"The job was cut off on the worker {verdict.worker}.{times}")
            verdict = Copy()
        if isinstance(verdict, Copy):
            report.dropped_copy(task, request.id)
        elif isinstance(verdict, Joined):
            report.merged(task, request.id, verdict.id, verdict.trace)
        elif isinstance(verdict, Replaced):
            report.merged(task, request.id, None)
            merged.store(task, request, None)
        raise Dropped(verdict, self._grant is not None)

    def _wait(self, verdict: Wait) -> None:
        delivery = self._delivery
        if delivery.receipt.can_return:
            self._has_gone_back = True
            tracing.goes_back(report.awaited(delivery.holder, verdict))
            raise MustWait(delivery.header_now(), verdict)
        with suppress(SoftTimeLimitExceeded):
            time.sleep(_LONG_WAIT)

    def _workflow(self) -> list[Any]:
        request = self._request
        parts = (request.chain, request.callbacks, request.errbacks, request.chord)
        return [list(part) if part else None for part in parts]

    def _shows(self, succeeded: bool) -> bool:
        """Whether anyone can see the outcome before the locks are released."""
        request = self._request
        if not succeeded and (request.errbacks or self._task.store_errors_even_if_ignored):
            return True
        return bool(self._delivery.message.wants or request.callbacks or request.chain)

    def _seal(self, succeeded: bool) -> None:
        delivery = self._delivery
        # Failing that, the release will do it. A time limit is for the body, which has ended.
        with suppress(Unavailable, SoftTimeLimitExceeded):
            delivery.store.mark_closing(
                delivery.holder, delivery.message.min_interval if succeeded else 0
            )

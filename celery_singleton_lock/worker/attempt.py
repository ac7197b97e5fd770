"""One delivery in the pool: it runs, follows another run, is put off, or is dropped."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn

from celery import states
from celery.exceptions import Ignore, Retry, SoftTimeLimitExceeded

from ..locking import interrupt, lease
from ..locking.lease import Grant
from ..merging.envelope import HEADER
from ..merging.result import shares_results
from ..runtime import report
from ..store import Outcome, Unavailable, Verdict
from .delivery import Delivery, ignores_result
from .put_off import backoff, put_off

if TYPE_CHECKING:
    from celery.app.task import Context

    from ..task import SingletonTask

_OUTCOMES: dict[str | None, Outcome] = {
    states.SUCCESS: "success",
    states.FAILURE: "failure",
    states.IGNORED: "ignored",
    states.RETRY: "retry",
}
#: Seconds between tries at a lock whose holder has only to store its result and release.
_SHORT_WAITS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064)


def track_started(task: SingletonTask, request: Context) -> None:
    if task.singleton_tracks_started and not ignores_result(task, request):
        meta = {"pid": os.getpid(), "hostname": request.hostname}
        task.backend.store_result(request.id, meta, states.STARTED, request=request)


class Attempt:
    _grant: Grant | None = None
    #: How it ended, unless that is for its body to say.
    _outcome: Outcome | None = None
    #: The id and the stored result of the run that it follows.
    _followed: tuple[str, dict[str, Any]]

    def __init__(self, task: SingletonTask, request: Context) -> None:
        self._task, self._request = task, request
        self._options = task.singleton_options
        self._delivery = Delivery(task, request)

    def acquire(self) -> Grant | None:
        """None if it is to follow a run. Raises ``Ignore`` once it is put off or dropped."""
        while True:
            try:
                return self._acquire()
            except (Unavailable, SoftTimeLimitExceeded):  # That limit is for a body.
                self._put_off(Verdict("wait", outage=True))

    def run(self, grant: Grant, body: Callable[[], Any]) -> Any:
        lease.enter(grant)
        envelope = self._delivery.call.envelope
        setattr(self._request, HEADER, envelope.header())  # A retry carries it on.
        succeeded = False
        try:
            track_started(self._task, self._request)
            value = interrupt.call(grant, body, interrupts=self._options.interrupts)
            succeeded = True
            return value
        except (Retry, Ignore):
            grant.sealed = True  # Its retry has sealed it, or it shows no outcome.
            raise
        finally:
            # Celery shows the outcome before any hook can release. Who has seen it must not join.
            if self._options.merges and not grant.sealed and self._shows(succeeded):
                grant.seal(self._options.min_interval if succeeded else 0)

    def follow(self) -> Any:
        run_id, stored = self._followed
        self._outcome = "merged"
        report.merged(self._task, self._request.id, run_id)
        if stored["status"] == states.FAILURE:
            raise self._task.backend.exception_to_python(stored["result"])
        return stored["result"]

    def release(self, state: str | None) -> None:
        delivery, task = self._delivery, self._task
        outcome = self._outcome or _OUTCOMES.get(state, "lost")
        copied = self._may_have_copies()
        if not (grant := self._grant):
            lease.release(delivery.store, delivery, outcome, copied=copied)
            return
        if grant.ended and outcome == "failure":
            outcome = "lost"
        kept = delivery.call.stored or (outcome == "failure" and task.store_errors_even_if_ignored)
        readable = kept and outcome != "ignored" and shares_results(task)
        lease.leave(grant)
        grant.release(
            outcome, readable=readable, copied=copied, interval=self._options.min_interval
        )

    def _acquire(self) -> Grant | None:
        delivery, short_waits = self._delivery, iter(_SHORT_WAITS)
        while True:
            asked_at, verdict = monotonic(), delivery.ask()
            if verdict.kind == "run":
                self._grant = Grant(delivery.store, delivery, verdict, asked_at)
                return self._grant
            if verdict.kind == "follow":
                if self._can_follow(verdict.id):
                    return None
                delivery.call.alone = True
            elif verdict.kind != "wait":
                self._drop(verdict)
            elif verdict.ending and (pause := next(short_waits, 0)):
                time.sleep(pause)
            else:
                self._put_off(verdict)

    def _can_follow(self, run_id: str) -> bool:
        try:
            stored = self._task.backend.get_task_meta(run_id, cache=False)
        except SoftTimeLimitExceeded:
            raise
        except Exception:  # Whatever the backend's trouble, this job can still run itself.
            return False
        self._followed = run_id, stored
        return stored["status"] in (states.SUCCESS, states.FAILURE)

    def _drop(self, verdict: Verdict) -> NoReturn:
        task, request = self._task, self._request
        self._outcome = "merged"
        if verdict.kind == "copy":
            report.dropped_copy(self._delivery)
        else:
            report.merged(task, request.id, verdict.id or None)
        if verdict.kind == "replaced":
            reason, store = "replaced by a newer call", not ignores_result(task, request)
            task.backend.mark_as_revoked(request.id, reason, request=request, store_result=store)
        raise Ignore

    def _put_off(self, verdict: Verdict) -> None:
        """Returns only if the broker is down too. Then the job keeps its slot and tries again."""
        envelope = self._delivery.call.envelope
        if put_off(self._delivery, self._request, backoff(envelope)):
            self._outcome = "waiting"
            if not envelope.put_offs:
                report.waiting(self._delivery, verdict)
            raise Ignore
        with suppress(SoftTimeLimitExceeded):
            time.sleep(1)

    def _shows(self, succeeded: bool) -> bool:
        request = self._request
        if not succeeded and (request.errbacks or self._task.store_errors_even_if_ignored):
            return True
        return bool(self._delivery.call.envelope.watched or request.callbacks or request.chain)

    def _may_have_copies(self) -> bool:
        """Whether its message was unacknowledged for long enough to be delivered again."""
        delivery, now = self._delivery, monotonic()
        return bool(
            self._request.eta
            or delivery.call.envelope.put_offs
            or delivery.call.redelivered
            or now - delivery.receipt.at > delivery.store.settings.visibility / 2
            or (self._grant and now - self._grant.started > delivery.ttl / 3)
        )

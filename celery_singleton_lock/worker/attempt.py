"""One delivery in the pool: it runs, follows another run, is put off, or is dropped."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from celery import signals, states
from celery.exceptions import Ignore, Retry, SoftTimeLimitExceeded

from .. import interrupt, lease, report
from ..envelope import HEADER
from ..result import shares_results
from ..store import Outcome, Unavailable, Verdict, store_of
from .delivery import ask, bid_of, ignores_result, receipt_of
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


def is_delivery(request: Context) -> bool:
    """False for a direct call, also from a body, where it inherits the delivery's request."""
    return not (
        request.called_directly or request.is_eager or hasattr(request, "singleton_attempt")
    )


def deliver(task: SingletonTask, body: Callable[[], Any]) -> Any:
    request = task.request
    request.headers, request.singleton_attempt = request.headers or {}, None
    if not task.singleton_options.guarded:
        _track_started(task, request)
        return body()
    attempt = request.singleton_attempt = Attempt(task, request)
    return attempt.start(body)


def finish(task: SingletonTask, state: str | None) -> None:
    request = task.request
    if attempt := getattr(request, "singleton_attempt", None):
        attempt.finish(state)  # If a soft time limit lands in this, task_postrun does it again.
        request.singleton_attempt = None
    elif is_delivery(request):  # It failed before its attempt, in before_start for one.
        request.singleton_attempt = None
        abandon(task, request)


def abandon(task: SingletonTask, request: Context) -> None:
    """Frees whatever a message has that will not run, or whose process has died."""
    if task.singleton_options.guarded:
        store = store_of(task.app)
        try:
            bid, _ = bid_of(task, request, store)
        except Exception:  # Arguments that make no job have taken nothing.
            return
        lease.release(store, bid)


@signals.task_postrun.connect  # type: ignore[untyped-decorator]
def _finish_where_after_return_is_skipped(task: Any, state: str | None = None, **_: Any) -> None:
    if hasattr(task, "singleton_options"):
        finish(task, state)


def _track_started(task: SingletonTask, request: Context) -> None:
    if task.singleton_tracks_started and not ignores_result(task, request):
        meta = {"pid": os.getpid(), "hostname": request.hostname}
        task.backend.store_result(request.id, meta, states.STARTED, request=request)


class Attempt:
    def __init__(self, task: SingletonTask, request: Context) -> None:
        self._task, self._request = task, request
        self._options = task.singleton_options
        self._store = store_of(task.app)
        self._bid, self._call = bid_of(task, request, self._store)
        self._lease: lease.Grant | None = None
        self._outcome: Outcome | None = None

    def start(self, body: Callable[[], Any]) -> Any:
        short_waits = iter(_SHORT_WAITS)
        while True:
            asked_at = monotonic()
            try:
                verdict = ask(self._store, self._bid, self._call)
            except Unavailable:
                verdict = Verdict("wait", outage=True)
            if verdict.kind == "run":
                return self._run(lease.Grant(self._store, self._bid, verdict, asked_at), body)
            if verdict.kind == "follow":
                if shared := self._read_outcome(verdict.id):
                    return self._follow(verdict.id, shared)
                self._call.alone = True
            elif verdict.kind != "wait":
                self._drop(verdict)
            elif verdict.ending and (pause := next(short_waits, 0)):
                time.sleep(pause)
            else:
                self._put_off(verdict)

    def _run(self, grant: lease.Grant, body: Callable[[], Any]) -> Any:
        self._lease = grant
        lease.enter(grant)
        setattr(self._request, HEADER, self._call.envelope.header())  # A retry carries it on.
        succeeded = False
        try:
            _track_started(self._task, self._request)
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

    def _shows(self, succeeded: bool) -> bool:
        request = self._request
        if not succeeded and (request.errbacks or self._task.store_errors_even_if_ignored):
            return True
        return bool(self._call.envelope.watched or request.callbacks or request.chain)

    def _read_outcome(self, run_id: str) -> dict[str, Any] | None:
        try:
            meta: dict[str, Any] = self._task.backend.get_task_meta(run_id, cache=False)
        except Exception:  # Whatever the backend's trouble, this job can still run itself.
            return None
        return meta if meta["status"] in (states.SUCCESS, states.FAILURE) else None

    def _follow(self, run_id: str, shared: dict[str, Any]) -> Any:
        self._outcome = "merged"
        report.merged(self._task, self._request.id, run_id)
        if shared["status"] == states.FAILURE:
            raise self._task.backend.exception_to_python(shared["result"])
        return shared["result"]

    def _drop(self, verdict: Verdict) -> None:
        task, request = self._task, self._request
        self._outcome = "merged"
        if verdict.kind == "copy":
            report.dropped_copy(self._bid)
        else:
            report.merged(task, request.id, verdict.id or None)
        if verdict.kind == "replaced":
            reason, store = "replaced by a newer call", not ignores_result(task, request)
            task.backend.mark_as_revoked(request.id, reason, request=request, store_result=store)
        raise Ignore

    def _put_off(self, verdict: Verdict) -> None:
        """Returns only if the broker is down too. Then the job keeps its slot and tries again."""
        envelope = self._call.envelope
        if put_off(self._task, self._request, envelope, backoff(envelope)):
            self._outcome = "waiting"
            if not envelope.put_offs:
                report.waiting(self._bid, verdict)
            raise Ignore
        with suppress(SoftTimeLimitExceeded):  # That is for a body, and none has started.
            time.sleep(1)

    def finish(self, state: str | None) -> None:
        outcome = self._outcome or _OUTCOMES.get(state, "lost")
        copied = self._may_have_copies()
        if not (grant := self._lease):
            lease.release(self._store, self._bid, outcome, copied=copied)
            return
        if grant.ended and outcome == "failure":
            outcome = "lost"
        kept = self._call.stored or (
            outcome == "failure" and self._task.store_errors_even_if_ignored
        )
        readable = kept and outcome != "ignored" and shares_results(self._task)
        lease.leave(grant)
        grant.release(
            outcome, readable=readable, copied=copied, interval=self._options.min_interval
        )

    def _may_have_copies(self) -> bool:
        """Whether its message was unacknowledged for long enough to be delivered again."""
        request, now = self._request, monotonic()
        return bool(
            request.eta
            or self._call.envelope.put_offs
            or self._call.redelivered
            or now - receipt_of(request).at > self._store.settings.visibility / 2
            or (self._lease and now - self._lease.started > self._bid.ttl / 3)
        )

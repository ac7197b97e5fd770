"""The caller's side: claim, then join, or publish and confirm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from celery import signals, uuid
from celery.result import AsyncResult
from celery.utils.time import maybe_iso8601, maybe_make_aware

from ..errors import DuplicateTask
from ..locking.lease import running_job
from ..runtime import report
from ..store import Call, Store, Unavailable, Verdict, locking_store, stand_ins
from .envelope import BEAT_HEADER, HEADER, Envelope, random_name
from .result import JoinedResult, OwnResult, shares_results, stores_results

if TYPE_CHECKING:
    from ..task import SingletonTask

_WORKFLOW = ("link", "link_error", "chain", "chord", "group_id")
#: Celery sets these on a callback and on a frozen signature, and then ignores what is returned.
_STEP = ("parent_id", "reply_to")
_ROUTE = ("queue", "exchange", "routing_key", "priority")

_beats: list[object] = []


@signals.beat_init.connect  # type: ignore[untyped-decorator]
def _note_beat(sender: object, **_: Any) -> None:
    """Celery 5.5 does not mark its ticks."""
    _beats.append(sender)


class Outgoing:
    """One call of ``apply_async``."""

    _claimed: tuple[Store, Call, int] | None = None

    def __init__(self, task: SingletonTask, options: dict[str, Any]) -> None:
        self._task = task
        #: What to publish with. ``claim`` adds the task id and the envelope.
        self.options = options

    def claim(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> JoinedResult | None:
        """The result of the job that the call has joined, if it needs no message."""
        task, options = self._task, self.options
        if not task.singleton_options.guarded:
            return None
        job = task.singleton_options.job_of_call(args, kwargs, options.get("serializer"))
        if not (store := locking_store(task.app)):
            return None
        call = _call(task, job.identity, options)
        envelope = call.envelope
        try:
            claim = store.claim(call) if task.singleton_options.merges else None
        except Unavailable:
            claim = None  # The message goes out all the same, and makes its claim when it arrives.
        if claim:
            if claim.stuck:
                report.stuck(task, *claim.stuck)
            if claim.kind == "joined":
                return self._join(claim)
            envelope.gen, envelope.rank = claim.gen, claim.rank
            self._claimed = store, call, claim.due

        if stand_ins and task.app.conf.task_always_eager:  # No worker will come for the claim.
            self.withdraw()
        else:
            envelope.id = options["task_id"] = envelope.id or uuid()
            options["headers"] = {**(options.get("headers") or {}), HEADER: envelope.header()}
        return None

    def confirm(self, result: OwnResult) -> None:
        """The message is on the broker, so other calls may join it."""
        if not hasattr(result, "joined") and isinstance(result, AsyncResult):  # eager, or a mixin's
            result.joined = False
        if not self._claimed:
            return
        store, call, due = self._claimed
        if getattr(result, "id", None) == call.envelope.id:  # A base class may not have sent it.
            result.claim = call.record, call.envelope.gen or ""
            with suppress(Unavailable):
                store.confirm(call, due)

    def withdraw(self) -> None:
        if self._claimed:
            (store, call, _), self._claimed = self._claimed, None
            with suppress(Unavailable):  # Nobody joins a claim that was never confirmed.
                store.withdraw(call)

    def _join(self, claim: Verdict) -> JoinedResult:
        task = self._task
        report.merged(task, None, claim.id)
        if task.singleton_options.policy == "raise" and not _is_tick(self.options):
            raise DuplicateTask(claim.id, task.name)
        result = JoinedResult(claim.id, task.backend, app=task.app)
        result.ignored = self.options.get("ignore_result", task.ignore_result)
        result.finished = claim.finished
        return result


def _call(task: SingletonTask, identity: str | None, options: dict[str, Any]) -> Call:
    """Reads ``apply_async``'s options for what decides whether the call can be merged."""
    envelope = Envelope(options.get("task_id") or "", random_name(), identity)
    call = task.singleton_options.call(envelope)
    call.parent = running_job()
    if not options.get("ignore_result", task.ignore_result) and stores_results(task):
        call.stored, call.wants_result = True, not _is_tick(options)
        envelope.watched = call.wants_result or shares_results(task)
    if (expires := options.get("expires", task.expires)) is not None:
        call.expires = _seconds_until(expires)
    if not options:
        return call

    call.parent = call.parent or options.get("parent_id")
    call.delay = max(_seconds_until(options.get("countdown") or options.get("eta") or 0), 0)
    route = [getattr(options.get(name), "name", options.get(name)) for name in _ROUTE]
    if any(part is not None for part in route):
        call.route = " ".join(map(str, route))
    if any(map(options.get, _WORKFLOW)):
        envelope.watched = envelope.firm = True
    if envelope.id and options.get("retries"):
        call.retry = True
        before = Envelope.read(task.request, envelope.id) or Envelope.read(options, envelope.id)
        if task.singleton_options.merges:
            envelope.gen = (before and before.gen) or envelope.call
        if before:
            envelope.firm = before.firm
            envelope.rank = before.rank if before.job == identity else None
    elif any(map(options.get, _STEP)):
        envelope.firm = True
    call.pinned = bool(envelope.id) or envelope.firm
    return call


def _is_tick(options: dict[str, Any]) -> bool:
    return bool(_beats) or BEAT_HEADER in (options.get("headers") or ())


def _seconds_until(when: float | datetime | str) -> float:
    if not isinstance(when, (datetime, str)):
        return when
    moment: datetime = maybe_make_aware(maybe_iso8601(when))
    return (moment - datetime.now(timezone.utc)).total_seconds()

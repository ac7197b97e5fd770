"""The caller's side: claim, then join, or publish and confirm."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from celery import signals, uuid
from celery.utils.time import maybe_iso8601, maybe_make_aware

from . import report
from .envelope import BEAT_HEADER, HEADER, Envelope, random_name
from .errors import DuplicateTask
from .lease import running_job
from .result import JoinedResult, OwnResult, shares_results, stores_results
from .store import Call, Store, Unavailable, Verdict, locking_store, stand_ins

if TYPE_CHECKING:
    from .task import SingletonTask

_WORKFLOW = ("link", "link_error", "chain", "chord", "group_id")
#: Celery sets these on a callback and on a frozen signature, and then ignores what is returned.
_STEP = ("parent_id", "reply_to")
_ROUTE = ("queue", "exchange", "routing_key", "priority")

_beats: list[object] = []


@signals.beat_init.connect  # type: ignore[untyped-decorator]
def _note_beat(sender: object, **_: Any) -> None:
    """Celery 5.5 does not mark its ticks."""
    _beats.append(sender)


def publish(
    task: SingletonTask,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: dict[str, Any],
    send: Callable[..., OwnResult],
) -> OwnResult:
    rules = task.singleton_options
    if not rules.guarded:
        return _unjoined(send(**options))
    job = rules.job_of_call(args, kwargs, options.get("serializer"))
    store = locking_store(task.app)
    if not store:
        return _unjoined(send(**options))

    call = _call(task, store, job.identity, options)
    claim = _claim(task, store, call) if rules.merges else None
    if claim and claim.kind == "joined":
        return _join(task, claim, options)
    if stand_ins and task.app.conf.task_always_eager:  # No worker will come for the claim.
        _withdraw(store, call)
        return _unjoined(send(**options))

    envelope = call.envelope
    envelope.id = options["task_id"] = options.get("task_id") or uuid()
    options["headers"] = {**(options.get("headers") or {}), HEADER: envelope.header()}
    try:
        result = send(**options)
    except BaseException:
        if claim:
            _withdraw(store, call)
        raise
    if claim and getattr(result, "id", None) == envelope.id:  # A base class may not have sent it.
        with suppress(Unavailable):
            store.confirm(call, claim.due)
        result.claim, result.lent = (call.record, envelope.gen or ""), True
    return result


def _call(task: SingletonTask, store: Store, identity: str | None, options: dict[str, Any]) -> Call:
    rules, task_id = task.singleton_options, options.get("task_id") or ""
    envelope = Envelope(task_id, random_name(), identity)
    call = Call(
        envelope, rules.record(identity or ""), rules.policy, rules.ttl or store.settings.ttl
    )
    call.stored = not options.get("ignore_result", task.ignore_result) and stores_results(task)
    call.wants_result = envelope.watched = call.stored
    call.parent = running_job()
    call.expires = _seconds_until(options.get("expires", task.expires))
    if _is_tick(options):
        call.wants_result, envelope.watched = False, call.stored and shares_results(task)
    if not options:
        return call

    call.parent = call.parent or options.get("parent_id")
    call.delay = max(_seconds_until(options.get("countdown") or options.get("eta")) or 0, 0)
    route = [getattr(options.get(name), "name", options.get(name)) for name in _ROUTE]
    if any(part is not None for part in route):
        call.route = " ".join(map(str, route))
    if any(map(options.get, _WORKFLOW)):
        envelope.watched = envelope.firm = True
    if task_id and options.get("retries"):
        call.retry = True
        before = Envelope.read(task.request, task_id) or Envelope.read(options, task_id)
        envelope.gen = (before and before.gen) or envelope.call if rules.merges else None
        if before:
            envelope.firm = before.firm
            envelope.rank = before.rank if before.job == identity else None
    elif any(map(options.get, _STEP)):
        envelope.firm = True
    call.pinned = bool(task_id) or envelope.firm
    return call


def _claim(task: SingletonTask, store: Store, call: Call) -> Verdict | None:
    try:
        claim = store.claim(call)
    except Unavailable:
        return None  # The message goes out all the same, and makes its claim when it arrives.
    call.envelope.gen, call.envelope.rank = claim.gen, claim.rank
    if claim.stuck:
        report.stuck(task, *claim.stuck)
    return claim


def _join(task: SingletonTask, claim: Verdict, options: dict[str, Any]) -> JoinedResult:
    report.merged(task, None, claim.id)
    if task.singleton_options.policy == "raise" and not _is_tick(options):
        raise DuplicateTask(claim.id, task.name)
    result = JoinedResult(claim.id, backend=task.backend, app=task.app)
    result.ignored = options.get("ignore_result", task.ignore_result)
    result.finished = claim.finished
    return result


def _withdraw(store: Store, call: Call) -> None:
    with suppress(Unavailable):  # Nobody joins a claim that was never confirmed.
        store.withdraw(call)


def _unjoined(result: OwnResult) -> OwnResult:
    """An eager result is of Celery's own class."""
    if result is not None:
        result.joined = False
    return result


def _is_tick(options: dict[str, Any]) -> bool:
    return bool(_beats) or BEAT_HEADER in (options.get("headers") or ())


def _seconds_until(when: float | datetime | str | None) -> float | None:
    if not isinstance(when, (datetime, str)):
        return when
    moment: datetime = maybe_make_aware(maybe_iso8601(when))
    return (moment - datetime.now(timezone.utc)).total_seconds()

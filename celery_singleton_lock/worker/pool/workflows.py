"""With ``spans_workflow``, a job outlives its body: it keeps its run and its locks until the
workflow that it has replaced itself with ends. A callback and an errback see to that."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from celery import Task, shared_task, signals, states
from celery.app.task import Context
from celery.canvas import StampingVisitor

from ...config.locks import Need
from ...config.policies import POLICIES
from ...errors import LockLost, LockUnavailable
from ...locking import guests, heartbeat, lease
from ...locking.lease import Grant
from ...merging.call_options import route_of
from ...merging.wants import shares_results
from ...runtime import internals, threads
from ...store import Holder, Message, Outcome, Store, Unavailable, store_of

#: Celery keeps names that start so out of its lists of tasks.
_CALLBACK, _ERRBACK = "celery.singleton_workflow_succeeded", "celery.singleton_workflow_failed"
TASKS = _CALLBACK, _ERRBACK


def replace(
    task: Task, grant: Grant, message: Message, workflow: Any, send: Callable[[Any], Any]
) -> Any:
    """``send`` is Celery's ``replace``, which links the request's errbacks to the workflow."""
    holder, request = grant.holder, task.request
    try:
        if not grant.store.hold_for_workflow(holder):
            raise LockLost("the lease had ended, so the workflow was not started")
    except Unavailable as error:
        raise LockUnavailable(
            f"the workflow was not started: Redis cannot be used ({error})"
        ) from None
    heartbeat.drop(holder.token)  # Its permits now last without.
    heartbeat.show()

    run = {"run": _described(holder, message) | {"readable": shares_results(task)}}
    # The route is for a worker that does not know these two tasks, and sends them on. A lock's name
    # can hold a task's arguments, so monitors are not shown them.
    options = route_of(request) | {"kwargsrepr": "{...}"}
    callback = task.app.signature(_CALLBACK, kwargs=run, options=options, immutable=True)
    errback = task.app.signature(_ERRBACK, kwargs=run, options=options)
    if _last_step(workflow).subtask_type == "group":  # A callback would follow its first member.
        workflow |= task.app.tasks["celery.accumulate"].s(index=0)
    workflow.stamp(_Invitation({holder.token: message.record}))
    _last_step(workflow).link(callback)  # Linked to the whole, it comes early in some shapes.
    own_errbacks = request.errbacks
    request.errbacks = [errback, *(own_errbacks or ())]
    try:
        return send(workflow)
    finally:
        request.errbacks = own_errbacks


class _Invitation(StampingVisitor):
    """Stamps every step as a guest. Only a visitor reaches the body of a chord."""

    def __init__(self, hosts: dict[str, Any]) -> None:
        self._stamps = {guests.STAMP + token: job for token, job in hosts.items()}

    def on_signature(self, sig: Any, **headers: Any) -> dict[str, Any]:
        return dict(self._stamps)


def _last_step(workflow: Any) -> Any:
    if workflow.subtask_type == "chord":
        return _last_step(workflow.body)
    if workflow.subtask_type == "chain" and workflow.tasks:
        return _last_step(workflow.tasks[-1])
    return workflow


@cache
def keep_guests_across_replace() -> None:
    """Any task can be a step, and replace itself. Celery would not pass its stamps on."""
    plain_replace = Task.replace

    def replace_with_stamps(self: Task, sig: Any) -> Any:
        if hosts := guests.hosts_of(self.request):
            sig.stamp(_Invitation(hosts))
        return plain_replace(self, sig)

    Task.replace = replace_with_stamps


def _described(holder: Holder, message: Message) -> dict[str, Any]:
    """What it takes to end the run. It travels in messages, and so is part of the stored format."""
    return {
        "token": holder.token,
        "record": message.record,
        "needs": [[need.name, need.limit, need.task] for need in holder.needs],
        "policy": message.policy.name,
        **{name: getattr(message, name) for name in _MESSAGE_FIELDS},
    }


_MESSAGE_FIELDS = ("task", "ttl", "call", "id", "identity", "variant", "gen", "min_interval")


def _end(run: dict[str, Any], outcome: Outcome) -> None:
    """Safe to repeat, as it frees only what that token has."""
    message = Message(policy=POLICIES[run["policy"]], **{n: run[n] for n in _MESSAGE_FIELDS})
    needs = [Need(name, limit, task=owner) for name, limit, owner in run["needs"]]
    holder = Holder(run["token"], needs, message.ttl)

    def finish(store: Store) -> None:
        store.finish(holder, message, outcome, followable=True, readable=run["readable"])

    lease.release(store_of(internals.current_app()), finish)


def _succeeded(*, run: dict[str, Any]) -> None:
    _end(run, "succeeded")


def _failed(request: Any = None, exc: Any = None, traceback: Any = None, *, run: Any) -> None:
    """With these parameters, and unbound, Celery calls it on the spot."""
    _end(run, "failed")


shared_task(name=_CALLBACK, base=Task, ignore_result=True)(_succeeded)
shared_task(name=_ERRBACK, base=Task, ignore_result=True)(_failed)


def _end_those_in(links: Any, name: str, outcome: Outcome) -> None:
    for link in links:
        if link.get("task") == name:
            threads.log_errors(partial(_end, link["kwargs"]["run"], outcome))


@signals.task_postrun.connect  # type: ignore[untyped-decorator]
def _end_at_once(task: Task, state: str | None = None, **_: Any) -> None:
    """The callback may have a long queue ahead of it."""
    if state == states.SUCCESS and (callbacks := task.request.callbacks):
        _end_those_in(callbacks, _CALLBACK, "succeeded")


@signals.task_revoked.connect  # type: ignore[untyped-decorator]
def _end_if_revoked(request: Context, **_: Any) -> None:
    """Celery calls no errback for a revoked step, though its workflow stops there."""
    _end_those_in(request.errbacks or (), _ERRBACK, "void")

"""A job with ``spans_workflow`` keeps its run and its locks after its body has called
``self.replace(workflow)``, until that workflow ends.

The workflow gets a callback and an errback (``workflow_tasks.py``), and either one ends the job.
Each step of the workflow gets a stamp, with which it does not wait for the spanning job's locks.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import Celery, Task, states
from celery.app.task import Context
from celery.canvas import StampingVisitor
from kombu.utils.functional import maybe_list

from ...config.locks import PermitSpec
from ...config.policies import POLICIES
from ...errors import LockLost, LockUnavailable
from ...locking import heartbeat, lease, workflow_steps
from ...locking.lease import Grant
from ...locking.workflow_steps import STAMP, SUCCESSOR_STAMP
from ...merging.call_options import route_of
from ...merging.requirements import shares_results
from ...patches import internals
from ...runtime import threads
from ...store import Holder, Message, Outcome, Store, Unavailable, cancelling, store_of
from .. import cancelled
from ..patches.tasks import change_successors, extra_errback

#: The names of the two tasks. Celery leaves names that start with "celery." out of its task lists.
#: Queued messages carry these names. A worker holds those messages as it does a job's.
CALLBACK, ERRBACK = "celery.singleton_workflow_succeeded", "celery.singleton_workflow_failed"
TASKS = CALLBACK, ERRBACK

#: The fields of the job's ``Message`` that the callback and the errback carry, by these names.
_MESSAGE_FIELDS = ("task", "ttl", "call", "id", "identity", "variant", "min_interval")


def replace(
    task: Task, grant: Grant, message: Message, workflow: Any, send: Callable[[Any], Any]
) -> Any:
    """Does ``task.replace(workflow)`` for a job that is to span that workflow.

    ``send`` is Celery's own ``replace``, which also links the request's errbacks to the workflow.
    It ends the body with ``Ignore``, and the release that follows leaves the run and its locks
    alone (``workflow_goes_on`` in finish.lua). If it raises an error instead, they are freed. If
    the lease has ended or Redis is down, this raises an error, and publishes nothing.
    """
    holder = grant.holder
    try:
        if not grant.store.hold_for_workflow(holder):
            raise LockLost("the lease had ended, so the workflow was not started")
    except Unavailable as error:
        raise LockUnavailable(
            f"the workflow was not started: Redis cannot be used ({error})"
        ) from None
    heartbeat.drop(holder.token)  # Stop renewing: the locks now last until max_hold.
    heartbeat.update_table()

    callback, errback = _callback_and_errback(task, holder, message)
    # A callback on a group would run when the first member ends, so one more step collects them.
    if _last_step(workflow).subtask_type == "group":
        workflow |= task.app.tasks["celery.accumulate"].s(index=0)
    workflow.stamp(_StepStamper({holder.token: message.record}))
    # Linked to the whole workflow, the callback would run too early for some shapes of workflow.
    _last_step(workflow).link(callback)
    _stamp_successors(task, _StepStamper({holder.token: message.record}, SUCCESSOR_STAMP))
    with extra_errback(task.request, errback):
        return send(workflow)


def _stamp_successors(task: Task, stamper: _StepStamper) -> None:
    """Stamps the next step of the job's own chain, and its callbacks, with ``SUCCESSOR_STAMP``.

    A last step that takes no lock cannot be stopped, and sends those messages even if the job was
    cancelled meanwhile. By the stamp, a worker drops them. Unlike the workflow's steps, they still
    wait for the job's locks. The body of the job's chord is not stamped.
    """

    def stamped(successor: Any) -> Any:
        """Returns the successor, which may be a plain dict, as a signature with the stamp."""
        signature = task.app.signature(successor)
        signature.stamp(stamper)
        return signature

    change_successors(task.request, stamped)


def _callback_and_errback(task: Task, holder: Holder, message: Message) -> tuple[Any, Any]:
    """Returns the signatures of the two tasks in ``workflow_tasks.py``, each with all that it needs
    to end this job. The caller links them. The callback is immutable, and so gets no step's
    result."""
    kwargs = {"run": _describe_run(holder, message) | {"readable": shares_results(task)}}
    # They take the job's own route. A step's worker may not have this library, and then sends them
    # as messages. kwargsrepr hides the kwargs from monitors: a lock's name can contain arguments.
    options = route_of(task.request) | {"kwargsrepr": "{...}"}
    return (
        task.app.signature(CALLBACK, kwargs=kwargs, options=options, immutable=True),
        task.app.signature(ERRBACK, kwargs=kwargs, options=options),
    )


class _StepStamper(StampingVisitor):
    """Stamps signatures with the jobs that span them, for ``replace`` and for ``pass_on_stamps``.

    A stamp's name has the job's token. The step is cancelled with that job, whose permits do not
    count against it. With the prefix ``SUCCESSOR_STAMP``, only the first holds. The stamp's value
    is the job's record, by which ``Delivery.waits_for_itself`` knows a step that is that same job.
    It is a visitor because stamps that are given as keywords do not reach the body of a chord.
    """

    def __init__(self, spanning_jobs: dict[str, Any], prefix: str = STAMP) -> None:
        """``spanning_jobs`` has the record of each job, by its holder's token."""
        self._stamps = {prefix + token: job for token, job in spanning_jobs.items()}

    def on_signature(self, sig: Any, **headers: Any) -> dict[str, Any]:
        """Celery calls this for each task in the workflow, and adds the returned stamps to it."""
        return dict(self._stamps)


def _last_step(workflow: Any) -> Any:
    """The signature that ends the workflow, found through chords' bodies and chains' last tasks. It
    is the object itself, so a link to it changes the workflow. For a group it is the whole group,
    after which ``replace`` adds a step."""
    if workflow.subtask_type == "chord":
        return _last_step(workflow.body)
    if workflow.subtask_type == "chain" and workflow.tasks:
        return _last_step(workflow.tasks[-1])
    return workflow


def pass_on_stamps(task: Task, replacement: Any) -> None:
    """If a step of a spanned workflow replaces itself, stamps the replacement as a step too.
    ``startup.py`` has this called for every task's ``replace``, also an ordinary task's."""
    if spanning_jobs := workflow_steps.spanning_jobs_of(task.request):
        replacement.stamp(_StepStamper(spanning_jobs))


def _describe_run(holder: Holder, message: Message) -> dict[str, Any]:
    """Returns what ``end_spanning_job`` needs to make the job's ``Holder`` and ``Message`` again in
    any process. "needs" lists its locks. Queued messages carry this dict, so its keys cannot
    change."""
    return {
        "token": holder.token,
        "record": message.record,
        "needs": [[spec.name, spec.limit, spec.task] for spec in holder.permit_specs],
        "policy": message.policy.name,
        "gen": message.run_name,  # The run's name.
        **{name: getattr(message, name) for name in _MESSAGE_FIELDS},
    }


def end_spanning_job(run: dict[str, Any], outcome: Outcome) -> None:
    """Ends the run that ``_describe_run`` described, and releases its locks.

    The workflow's callback and errback call this, and so do the two receivers below. It is safe to
    repeat, because it releases only what that run's token still has. If Redis is down, the
    heartbeat's thread repeats the release. If the job was cancelled, this also restores
    ``REVOKED``.
    """
    fields = {name: run[name] for name in _MESSAGE_FIELDS}
    message = Message(policy=POLICIES[run["policy"]], run_name=run["gen"], **fields)
    permit_specs = [PermitSpec(name, limit, task=owner) for name, limit, owner in run["needs"]]
    holder = Holder(run["token"], permit_specs, message.ttl)

    def finish(store: Store) -> None:
        store.finish(holder, message, outcome, followable=True, readable=run["readable"])

    app = internals.current_app()
    lease.release(store_of(app), finish)
    if outcome != "discarded" and run["readable"] and (task := app.tasks.get(message.task)):
        with suppress(Unavailable):
            _undo_outcome_if_cancelled(task, holder.token, message.id)


def _undo_outcome_if_cancelled(task: Task, token: str, task_id: str) -> None:
    """Stores ``REVOKED`` again for a cancelled spanning job, if a step that was running at the
    cancel has since stored an outcome under the job's id.

    It leaves a result that belongs to a later call with that id, or that was there before the
    cancel (``keeps_result``). It deletes the outcome first, as Celery's backends overwrite no
    ``SUCCESS``.
    """
    store = store_of(task.app)
    if (
        cancelling.find_cancelled(store, [cancelling.about_workflow([token])])
        and not cancelling.keeps_result(store, task_id)
        and cancelled.has_outcome(task, task_id)
    ):
        task.backend.forget(task_id)
        cancelled.store_for_id(task, task_id)


def end_after_last_step(task: Task, state: str | None = None, **_: Any) -> None:
    """A ``task_postrun`` receiver, which ends a spanning job as soon as its last step succeeds.

    It gets every task, ordinary ones too, and knows a last step by its ``CALLBACK``. That callback
    would do the same, but may have a long queue ahead of it. It is still sent, and changes nothing.
    """
    if state == states.SUCCESS and (callbacks := task.request.callbacks):
        _end_linked_jobs(callbacks, CALLBACK, "succeeded")


def end_after_revoked_step(request: Context, **_: Any) -> None:
    """A ``task_revoked`` receiver, for every task. A revoked, expired or cancelled step stops its
    workflow, but no errback is called for it, so the spanning job is ended here. Its outcome is
    "discarded", so its followers run the job themselves."""
    _end_linked_jobs(request.errbacks or (), ERRBACK, "discarded")


def end_chord_if_cancelled(backend: Any, body: Any) -> bool:
    """Celery is about to fail this body of a chord, since a member has failed or was dropped. If
    the body is cancelled with a spanning job, this ends it as a dropped step and returns True.

    The body may have that job's id and errbacks, so Celery would turn the job's ``REVOKED`` into
    ``FAILURE`` and call them. Every member has ended by now, so the job's locks can be freed.
    """
    steps = list(cancelled.tasks_in([body]))
    if not (steps and _is_cancelled(backend.app, steps[0])):
        return False
    cancelled.store_for_unsent(backend.app, backend, [body, *(body.options.get("chain") or ())])
    # A body that is a chain has its errbacks itself, and one that is a group in its members.
    for errbacks in (body.options.get("link_error"), *(step.errbacks for step in steps)):
        _end_linked_jobs(maybe_list(errbacks) or (), ERRBACK, "discarded")
    return True


def _is_cancelled(app: Celery, step: Context) -> bool:
    """Whether a job that spans this step's workflow was cancelled. False if Redis is down."""
    if tokens := workflow_steps.ended_with(step):
        with suppress(Unavailable):
            question = cancelling.about_workflow(tokens)
            return bool(cancelling.find_cancelled(store_of(app), [question]))
    return False


def _end_linked_jobs(links: Any, name: str, outcome: Outcome) -> None:
    """Ends the spanning job of each signature in ``links`` whose task is ``name``, which is
    ``CALLBACK`` or ``ERRBACK``. Nested spanned workflows have several. The signatures are neither
    called nor removed, and an error is only logged."""
    for link in links:
        if link.get("task") == name:
            threads.log_errors(partial(end_spanning_job, link["kwargs"]["run"], outcome))

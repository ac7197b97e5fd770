"""Reads a delivered message as what the scripts take: a ``Holder``, which asks for locks, and a
``Message``, which belongs to a run. The main process and the pool both read it here, so they agree,
unless a ``unique_on`` or ``locks`` function gives the pool another answer."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from ..config import locks
from ..config.headers import BEAT_HEADER, stamp_names
from ..config.options import Job, Options
from ..config.policies import POLICIES
from ..locking import workflow_steps
from ..merging import errbacks, header, variants
from ..merging.header import Header, header_of, text_of
from ..merging.requirements import requirement_of, stores_results
from ..patches import internals
from ..runtime import report
from ..store import Holder, Message, Outcome, Store, random_name, store_of
from ..store.verdicts import Verdict

if TYPE_CHECKING:
    from celery import Task
    from celery.app.task import Context

#: The key in a request's ``properties`` under which the main process passes the tuple below to the
#: pool. It is not a header, because a retry would carry a header on to its new message.
POOL_CONTEXT = "singleton_receipt"


class PoolContext(NamedTuple):
    """What the main process tells the pool of one delivery. It is sent as a plain tuple, by
    ``SingletonRequest.write_pool_context``."""

    #: The delivery's token. It stays the same each time that the request goes to the pool.
    token: str
    #: The counted headers, which decide the job's variant. In the pool, Celery has mixed a
    #: message's headers with the request's other fields, so only the main process can pick them
    #: out.
    headers: Mapping[str, str]
    #: The name under which the main process has its tickets (``WaiterTable.process_name``), once
    #: ``Line.admit`` has had the request, and else None. The pool takes no ticket itself, and needs
    #: the name to take over or remove this message's ticket.
    waiter: str | None = None
    #: Whether the main process takes the request back if it must wait. That is so for every
    #: ``SingletonRequest``, on the plain path too. Any other request waits in its pool slot.
    can_return: bool = False
    #: When the message reached this worker, by ``time.monotonic()``, if it has a countdown. For one
    #: with no ``sent_at``, as from ``send_task``, this shows that it is older than a cancel.
    received_at: float | None = None


def name_from(text: str) -> str:
    """Makes a message's name from text that is the same in each of its deliveries, so that a copy
    gets the same name on any worker. It names a message that has no header, and renames a broadcast
    (``exchanges.py``) and one that is back from a dead-letter queue (``dead_letters.py``)."""
    return hashlib.blake2s(text.encode("utf-8", "surrogatepass")).hexdigest()[:24]


def ignores_result(task: Task, request: Context) -> bool:
    """Whether Celery stores no result of this call. Whether a call's ``ignore_result=False`` wins
    over its task's setting depends on Celery's version."""
    asked = vars(request).get("ignore_result")
    if asked is None or not internals.CALLS_OVERRIDE_IGNORE_RESULT:
        return bool(task.ignore_result or asked)
    return bool(asked)


class Delivery:
    """One delivery of a message, as the scripts see it: its ``holder`` and its ``message``.

    The main process and the pool each make their own from the request, which asks Redis nothing.
    What one learns reaches the other only through ``header_now`` and ``PoolContext``.
    """

    __slots__ = (
        "_under_callers_identity",
        "header",
        "holder",
        "knows_its_locks",
        "message",
        "pool_context",
        "store",
        "task",
        "waits_for_itself",
    )

    def __init__(self, task: Task, request: Context, *, in_pool: bool) -> None:
        """A ``unique_on`` function may depend on what only the pool has set up, such as a database
        connection. So unless ``in_pool``, the identity in the caller's header is used instead. If
        the header has none, as after ``send_task``, the function is called even in the main
        process."""
        options: Options = task.singleton_options
        self.task, self.store = task, store_of(task.app)
        settings, task_id = self.store.settings, text_of(request.id)
        # The main process has passed nothing if a task's own ``Strategy`` makes its requests.
        found = (request.properties or {}).get(POOL_CONTEXT)
        self.pool_context = PoolContext(
            *found or (random_name(), variants.counted(request.headers, settings))
        )
        self.header = sent = header.read(request, task_id)

        sent_identity, _, sent_variant = sent.get("job", "").partition(".")
        trusted = sent_identity if options.has_identity_function and not in_pool else None
        args = errbacks.unpack(task, request.args) if sent.get("errback") else request.args
        named = header.locks_in(sent) if options.locks_function else None
        #: False if the header does not list the locks, and the task's ``locks`` function has yet to
        #: be called for them. Only the pool may call it. Until then ``holder`` lacks the named
        #: locks.
        self.knows_its_locks = in_pool or named is not None or not options.locks_function
        job = options.job(args, request.kwargs, trusted, named if self.knows_its_locks else ())
        self.message = message = _read_message(task, request, task_id, sent, job)
        if self.pool_context.received_at and not message.sent_at:
            message.age = monotonic() - self.pool_context.received_at
        variants.set_variant(message, self.pool_context.headers, settings)
        exempt = message.is_retry or message.overrides_policy
        rate = locks.min_interval_rate(options.policy, options.min_interval, exempt=exempt)
        permit_specs = (*variants.job_permit_specs(message, settings, rate), *job.locks)
        self.holder = Holder(
            self.pool_context.token,
            permit_specs,
            options.ttl,
            options.name,
            task_id,
            options.max_hold,
            request.hostname,
            self.pool_context.waiter,
            sent.get("ticket"),
        )
        #: Whether it is a step of a workflow that this same job spans. It could never have its
        #: lock, so the pool fails it.
        self.waits_for_itself = False
        if request.stamps:
            spanning_jobs = workflow_steps.spanning_jobs_of(request)
            message.spanned_by = workflow_steps.ended_with(request)
            self.waits_for_itself = message.record in spanning_jobs.values()
            self.holder = workflow_steps.as_workflow_step(self.holder, spanning_jobs)

        #: The same message under the identity in its header, if that is not the one found here. Its
        #: claim or ticket in that other record must be withdrawn, or it would hold up that job.
        self._under_callers_identity: Message | None = None
        if sent_identity and sent["job"] != message.job:
            self._under_callers_identity = replace(
                message, identity=sent_identity, variant=sent_variant or None
            )
            message.run_name = None
            if options.has_identity_function and sent_identity != job.identity:
                _report_other_identity(task, task_id)
        message.unclaimed = message.policy.merges and not message.run_name

    @property
    def can_line_up(self) -> bool:
        """Whether the main process can ask for its locks. If not, ``Line.admit`` leaves it to the
        pool, which calls the ``locks`` function, or fails a step that would wait for itself."""
        return self.knows_its_locks and not self.waits_for_itself

    @property
    def is_as_sent(self) -> bool:
        """Whether its header still names its job, its run ("gen") and its rank. If not,
        ``Attempt._update_header`` rewrites the request's header, which a retry would carry on."""
        sent, message = self.header, self.message
        now = message.job, message.run_name, message.rank
        return (sent.get("job"), sent.get("gen"), sent.get("rank")) == now

    def ask(self, **how: Any) -> Verdict:
        """Runs deliver.lua, for the pool or the main process, and returns its verdict without
        acting on it. ``how`` is passed on to ``Store.deliver``, which may give ``message`` a run
        and a rank, and ``holder`` a ticket number. ``header`` stays as it came."""
        self._withdraw_from_callers_identity(self.store)
        return self.store.deliver(self.holder, self.message, **how)

    def _withdraw_from_callers_identity(self, store: Store) -> None:
        """If this worker finds another identity or variant than the header has, this frees the
        claim, the placeholder and any permit or ticket that the message has in the header's job. It
        leaves no marker, so the message can still run as its real job. ``ask`` and ``end`` call it
        first, and it does nothing once it has succeeded."""
        if as_sent := self._under_callers_identity:
            permit_specs = variants.job_permit_specs(as_sent, store.settings)
            store.finish(replace(self.holder, permit_specs=permit_specs), as_sent, "withdrawn")
            self._under_callers_identity = None

    def end(self, store: Store, outcome: Outcome, **facts: Any) -> None:
        """Tells finish.lua how this delivery has ended, which frees its permits. After "died" or
        "requeued" the message can still run again. Callers go through ``lease.release``, which
        stops the renewals, and repeats this with another ``store`` if Redis is down."""
        self._withdraw_from_callers_identity(store)
        store.finish(self.holder, self.message, outcome, **facts)

    def header_now(self, **more: Any) -> Header:
        """Returns a new header with the identity, the run, the rank, the locks and the ticket
        number that the message has by now. ``more`` replaces single fields. It is written nowhere:
        the caller puts it on the request, or on a message that it publishes."""
        # "put_offs" counts the times that a worker has published the message again.
        kept = {
            name: self.header.get(name)
            for name in ("policy", "errback", "parent", "put_offs", "sent_as", "sent_at")
        }
        named = None
        if self.task.singleton_options.locks_function and self.knows_its_locks:
            named = [spec for spec in self.holder.permit_specs if spec.lock]
        return header.write(self.message, named, ticket=self.holder.ticket, **kept | more)

    def header_for_copy(self) -> Header:
        """The header for publishing the message again. Its field "put_offs" counts those times. Any
        count makes the next ``SingletonRequest`` a possible copy, which is not logged as waiting
        again."""
        return self.header_now(put_offs=self.header.get("put_offs", 0) + 1)


def _read_message(task: Task, request: Context, task_id: str, sent: Header, job: Job) -> Message:
    """Makes the ``Message`` of a request. ``Delivery`` adds its variant and what its stamps say.

    ``sent`` is the library's header. It is empty if the caller did not go through this library, as
    with ``send_task``. The message's name is then worked out here, and so is "watched": whether a
    caller, a workflow or an errback needs its outcome.
    """
    options: Options = task.singleton_options
    policy = POLICIES[sent["policy"]] if "policy" in sent else options.policy
    stored = not ignores_result(task, request) and stores_results(task)
    is_step = bool(request.callbacks or request.chord or request.group)
    is_step = is_step or request.chain is not None  # A chain's last step has an empty one.
    eta_or_tag = None
    if sent:
        name, watched = sent["call"], sent.get("watched", False)
        is_step = sent.get("firm", False)  # That is the header's name for a workflow's step.
    else:
        # A sender may use one id twice. The due time or the Redis broker's tag tells them apart.
        eta_or_tag = request.eta or (request.properties or {}).get("delivery_tag")
        name = name_from(f"{task.name} {task_id} {request.retries} {eta_or_tag}")
        is_read = stored and not header_of(request, BEAT_HEADER)
        watched = is_step or is_read or bool(request.errbacks)

    message = Message(options.name, policy, options.ttl, name, task_id, job.identity)
    message.sent_as, message.sent_at = sent.get("sent_as"), sent.get("sent_at")
    message.lock_wait = options.lock_wait
    message.was_republished = bool(sent.get("put_offs"))
    message.overrides_policy = "policy" in sent
    if policy.merges:
        message.run_name, message.rank = (
            sent.get("gen"),  # That is the header's name for the run's name.
            sent.get("rank") if policy.replaces else None,
        )
        message.min_interval = (
            options.min_interval if policy.joins_running and not message.overrides_policy else 0
        )
    message.stores_result, message.needs_own_id, message.is_step = (
        stored and watched,
        watched,
        is_step,
    )
    message.requires = requirement_of(
        is_read=message.stores_result, passes_value=_passes_value(request), is_observed=watched
    )
    message.is_retry, message.acks_late = bool(request.retries), bool(task.acks_late)
    message.parent = sent.get("parent") or (request.parent_id and text_of(request.parent_id))
    message.is_redelivered = bool((request.delivery_info or {}).get("redelivered"))
    message.name_may_repeat = not (sent or eta_or_tag or message.is_redelivered)
    if stamps := request.stamps:
        message.stamps = stamp_names(stamps)
    if policy.replaces:
        message.max_wait = options.max_wait(0)
    return message


def _passes_value(request: Context) -> bool:
    """Whether its return value is passed on: to a chord's body, or to a callback or the chain's
    next step that is not immutable. As a follower it then needs the run's value, not just its
    success."""
    if not (request.chord or request.callbacks or request.chain):
        return False
    successors = [*(request.callbacks or ()), *(request.chain or ())[-1:]]
    return bool(request.chord) or not all(step.get("immutable") for step in successors)


def _report_other_identity(task: Task, task_id: str) -> None:
    """Warns that a ``unique_on`` function has given the pool another identity than the header has.
    The job still runs, under the pool's identity."""
    message = (
        "got another value from its unique_on function here than where it was sent, so callers "
        "may not merge it rightly. Let that function depend on the arguments alone."
    )
    report.about(logging.WARNING, "identity", task, task_id, message)

"""The caller's side of ``apply_async``.

A call first asks Redis to claim a run. If it joins an existing run instead, it sends no message.
Otherwise it publishes its message and then confirms the claim, after which others may join it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from celery import uuid
from celery.result import AsyncResult
from celery.states import READY_STATES

from ..config.headers import HEADER
from ..config.locks import PermitSpec
from ..config.options import Job, Options
from ..config.policies import POLICIES
from ..errors import DuplicateTask
from ..patches import internals
from ..runtime import report
from ..store import Store, Unavailable, cancelling, fake_stores, locking_store
from ..store.verdicts import Joined, Send
from . import batches, call_options, countdowns, header, late_headers, routers, variants
from .header import Header
from .requirements import shares_results
from .result import JoinedResult, OwnResult, joined_result

if TYPE_CHECKING:
    from celery import Task

#: An option of ``apply_async``, for this library's own use: fields for the header.
EXTRA = "singleton_lock_header"
#: The fields that a retry copies from the header of the message that it retries.
_KEPT_BY_RETRIES = ("policy", "errback", "sent_at")
_UNKNOWN_JOB = Job(None, ())

#: The ``apply_async`` of the class that follows ``SingletonTask`` among the task's bases.
Publish = Callable[..., Any]


def send(
    task: Task, own: Options, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> OwnResult:
    """Implements ``SingletonTask.apply_async``. ``own`` is the task's options, and ``options`` the
    call's.
    """
    if options:
        own.check_call(options)
        if (name := options.pop("on_duplicate", None)) is not None:
            options[EXTRA] = {"policy": own.policy_for_call(name).name}
    if own.takes_locks:
        outgoing = _Outgoing(task, own, args or (), kwargs or {}, options)
        if store := locking_store(task.app):
            return outgoing.send(store, publish, args, kwargs)
    return _with_joined_flag(publish(args, kwargs, **options))


def _with_joined_flag(result: Any) -> OwnResult:
    """Sets ``joined = False`` on a result that lacks it: an eager one, or one that a mixin made."""
    if not hasattr(result, "joined") and isinstance(result, AsyncResult):
        result.joined = False
    return result  # type: ignore[no-any-return]


class _NeedsNoMessage(Exception):
    """Ends Celery's ``send_task`` once the call's route shows that it has joined a run."""


class _Outgoing:
    """One call of ``apply_async``."""

    _store: Store
    #: The answer to the claim. None if no claim was made, or Redis could not be reached.
    _verdict: Joined | Send | None = None
    #: The ticket number that a call under "wait" has drawn.
    _ticket: str | None = None
    #: What a ``locks`` function gave.
    _named: Sequence[PermitSpec] | None = None
    #: An error from ``_claim_late``. Celery swallows what a signal's receiver raises, so ``send``
    #: raises it afterwards.
    _error: Exception | None = None
    #: The call's router, if that may add headers.
    _router: Any = None

    def __init__(
        self,
        task: Task,
        own: Options,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: dict[str, Any],
    ) -> None:
        self._task, self._own, self._options = task, own, options
        self._retried_header: Header = call_options.retried_header(task, options) if options else {}
        self._extra: dict[str, Any] = {}
        if self._retried_header:
            self._extra = {name: self._retried_header.get(name) for name in _KEPT_BY_RETRIES}
        self._extra |= options.pop(EXTRA, {})
        policy = POLICIES[self._extra["policy"]] if self._extra.get("policy") else own.policy
        self._call, job = (args, kwargs), _UNKNOWN_JOB
        # An errback's arguments are packed as JSON, so its job is left for the worker to work out.
        if not self._extra.get("errback"):
            job = own.job_of_call(args, kwargs, options.get("serializer"), named=())
        self._fits = job.fits
        is_timed = options.get("countdown") is not None or options.get("eta") is not None
        if own.debounce and policy.merges and not is_timed:
            options["countdown"] = countdowns.at_least(own.debounce, task.app)
        self._message = call_options.message_of(task, own, policy, job.identity, options)
        #: The task id, if the caller has given one. An earlier call may have had the same.
        self._chosen_id = self._message.id
        self._message.overrides_policy = bool(self._extra.get("policy"))

    def send(self, store: Store, publish: Publish, args: Any, kwargs: Any) -> OwnResult:
        """Claims, and then joins or publishes.

        Counted headers are part of the claim, so it is made as soon as they are all known: at once,
        after the router has run, or in the last moment before the message is published.
        """
        self._store, message, app = store, self._message, self._task.app
        # In a user's test with task_always_eager, Celery runs the call in place. The claim only
        # shows whether the call is a duplicate, and is withdrawn again.
        is_faked = bool(fake_stores and app.conf.task_always_eager)
        listed = store.settings.headers
        counts_headers = not is_faked and (listed or (listed is None and message.policy.merges))
        amqp = app.amqp
        if routers.may_add_headers(router := self._options.get("router") or amqp.router):
            self._router = router
        try:
            if counts_headers and (
                late_headers.may_be_added(
                    publish, app.send_task, amqp.create_task_message, amqp.send_task_message
                )
                or (self._router and not self._can_claim_once_routed(publish))
            ):
                with late_headers.inspecting_final_message(message.call, self._claim_late):
                    result = self._publish(publish, args, kwargs)
                if self._error:
                    raise self._error
            elif counts_headers and self._router:
                result = self._claim_once_routed(publish, args, kwargs)
            else:
                # Celery checks the arguments as it publishes, which a call that joins would never
                # reach.
                if not self._fits:
                    internals.check_arguments(self._task, *self._call)
                self._claim(self._options.get("headers"))
                if isinstance(self._verdict, Joined):
                    return self._join(self._verdict)
                if is_faked:
                    self._withdraw()
                    return _with_joined_flag(publish(args, kwargs, **self._options))
                result = self._publish(publish, args, kwargs)
        except BaseException:
            self._withdraw()
            raise
        return (
            self._join(self._verdict)
            if isinstance(self._verdict, Joined)
            else self._confirm(result)
        )

    def _claim(self, headers: Mapping[str, Any] | None) -> None:
        """Asks Redis where the call belongs, and sets ``_verdict``. Under "wait" it draws a ticket
        instead, which keeps the call's turn while its message is on the broker.
        """
        message, store, before = self._message, self._store, self._retried_header
        variants.read_headers(message, headers, store.settings)
        # A retry stays in the run of the message that it retries, and keeps its rank unless its new
        # arguments make it another job.
        if message.is_retry and message.policy.merges:
            message.is_step = before.get("firm", message.is_step and not before)
            rank = before.get("rank") if before.get("job") == message.job else None
            message.assign_run(before.get("gen") or message.call, rank)
        try:
            if message.policy.merges:
                sent_at = self._claim_run()
            elif message.policy.keeps_order and message.identity and not message.delay:
                message.identify(message.id or uuid())
                sent_at = self._ticket = store.draw_ticket(message)
            else:
                sent_at = self._time_of_call()
            # A cancel tells earlier calls from later ones by this field of the header. A retry
            # keeps the time of its first message.
            self._extra["sent_at"] = self._extra.get("sent_at") or sent_at
        # The message is published all the same, and the worker claims when it arrives. Under
        # "latest" the caller's clock gives it a rank.
        except Unavailable:
            if message.policy.replaces and not message.is_retry:
                message.assign_run(None, str(time.time_ns() // 1000))

    def _claim_run(self) -> str | None:
        """Sets ``_verdict``, and returns the time of the call in Redis if it needs a message."""
        self._verdict = verdict = self._store.claim(self._message)
        # The run spans a workflow that has already ended. Naming that run as the parent keeps the
        # call from being merged into it.
        if verdict.workflow and self._has_ended(verdict.workflow):
            self._message = replace(self._message, parent=verdict.workflow)
            self._verdict = verdict = self._store.claim(self._message)
        if isinstance(verdict, Joined):
            return None
        self._message.assign_run(verdict.run_name, verdict.rank)
        return verdict.sent_at

    def _time_of_call(self) -> str | None:
        """The time of a call that neither claims nor draws a ticket, and so has not learnt it from
        Redis. That is one under "allow", or one under "wait" with a countdown or no identity."""
        message = self._message
        if self._extra.get("sent_at"):  # It is a retry, which has its time already.
            return None
        if message.policy.keeps_order:
            return cancelling.server_time(self._store, "" if message.is_retry else self._chosen_id)
        # Under "allow", only its task id can cancel a call that is still on the broker. So Redis is
        # asked only if the caller chose that id, which an earlier, cancelled call may have had too.
        if not self._chosen_id:
            return cancelling.BEFORE_ANY_CANCEL
        if message.is_step or message.is_retry:
            return None
        return cancelling.server_time(self._store, self._chosen_id)

    def _has_ended(self, task_id: str) -> bool:
        """Whether the backend has a spanning job's result. It is stored a moment before the
        workflow's callback ends the run, and a caller that has seen it must get a new run.
        """
        return shares_results(self._task) and self._task.backend.get_state(task_id) in READY_STATES

    def _can_claim_once_routed(self, publish: Publish) -> bool:
        """Whether the claim can be made from within the router. Under "latest" it cannot, because a
        claim may shorten the countdown, which a router cannot do.
        """
        return not self._message.policy.replaces and late_headers.only_celery_publishes(
            publish, self._task.app
        )

    def _claim_once_routed(self, publish: Publish, args: Any, kwargs: Any) -> Any:
        """Claims when the router has added its headers. A duplicate still costs no message."""

        def claim(headers: Mapping[str, Any]) -> Header:
            self._claim(headers)
            if isinstance(self._verdict, Joined):
                raise _NeedsNoMessage
            self._ask_for_locks()
            return self._header()

        self._add_id_and_header(claim)
        with suppress(_NeedsNoMessage):
            return publish(args, kwargs, **self._options)

    def _claim_late(self, headers: dict[str, Any], body: Any) -> None:
        """Claims with the final headers and body, and rewrites the message's header.

        The message can no longer be stopped. If the call joins a run, the header says so, and the
        worker drops the message.
        """
        try:
            # A base class may have changed the arguments, so the identity is worked out again.
            if self._message.identity and isinstance(body, tuple):
                serializer = self._options.get("serializer")
                job = self._own.job_of_call(body[0], body[1], serializer, named=())
                self._message.identity = job.identity
            self._claim(headers)
            headers[HEADER] = self._header()
            if (sooner := self._countdown_cut()) and headers.get("eta"):
                due = datetime.fromisoformat(headers["eta"]) - timedelta(seconds=sooner)
                headers["eta"] = due.isoformat()
        except Exception as error:
            self._error = error

    def _countdown_cut(self) -> float:
        """By how many seconds ``max_wait`` has shortened the call's countdown."""
        return self._verdict.sooner / 1000 if isinstance(self._verdict, Send) else 0

    def _header(self) -> Header:
        message, verdict = self._message, self._verdict
        more = {"ticket": self._ticket, "parent": message.parent, **self._extra}
        if isinstance(verdict, Joined):
            more |= {"joined": verdict.id, "gen": verdict.run_name, "watched": False}
        return header.write(message, self._named, **more)

    def _publish(self, publish: Publish, args: Any, kwargs: Any) -> Any:
        self._ask_for_locks()
        self._add_id_and_header(lambda _: self._header())
        if sooner := self._countdown_cut():
            countdown = countdowns.at_most(self._message.delay - sooner, self._task.app)
            self._options |= {"eta": None, "countdown": countdown}
        return publish(args, kwargs, **self._options)

    def _ask_for_locks(self) -> None:
        """Calls the task's ``locks`` function. Where possible this waits until the call is known to
        need a message, so that a duplicate does not pay for it.
        """
        if self._own.locks_function and not self._extra.get("errback"):
            self._named = self._own.job_of_call(*self._call, self._options.get("serializer")).locks

    def _add_id_and_header(self, header_for: Callable[[Mapping[str, Any]], Header]) -> None:
        """Puts the task id and the header into the call's options.

        If the router may add headers, it is wrapped, and ``header_for`` is then called with the
        routed headers to make the final header.
        """
        message, options = self._message, self._options
        if not message.id:
            message.identify(uuid())
        options["task_id"] = options.get("task_id") or message.id
        if self._router:
            options["router"] = routers.HeaderAddingRouter(self._router, header_for)
        options["headers"] = {**(options.get("headers") or {}), HEADER: self._header()}

    def _confirm(self, result: Any) -> OwnResult:
        """Confirms the claim once the message is on the broker, so that other calls may join it.
        Inside ``producer.batch()`` that is when the batch is sent.
        """
        message, verdict = self._message, self._verdict
        # A mixin's apply_async may return without having published this message.
        was_sent = header.text_of(getattr(result, "id", None)) == message.id
        if was_sent:
            if isinstance(verdict, Send):
                result.message = message
            producer = self._options.get("producer") or self._options.get("publisher")
            batches.once_sent(producer, self._confirm_claim, self._withdraw)
        elif self._ticket:
            self._withdraw()
        return _with_joined_flag(result)

    def _confirm_claim(self) -> None:
        if isinstance(self._verdict, Send):
            with suppress(Unavailable):
                self._store.confirm(self._message, self._verdict.due)

    def _withdraw(self) -> None:
        """Removes the claim or the ticket of a message that was not published."""
        if isinstance(self._verdict, Send) or self._ticket:
            self._verdict = self._ticket = None
            # If this fails the claim simply lapses, and meanwhile no call joins it, as it is
            # unconfirmed.
            with suppress(Unavailable):
                self._store.finish(None, self._message, "withdrawn")

    def _join(self, verdict: Joined) -> JoinedResult:
        """Returns the result of the run that the call has joined. Under "raise" it raises instead,
        except for beat, which would log an error at each tick.
        """
        task = self._task
        report.merged(task, None, verdict.id, verdict.trace)
        if self._message.policy.refuses and not call_options.is_tick(self._options):
            raise DuplicateTask(verdict.id, task.name)
        result = joined_result(task, verdict.id)
        result.ignored = self._options.get("ignore_result", task.ignore_result)
        result.finished = verdict.finished
        return result

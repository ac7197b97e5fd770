"""The caller's side: claim, then join, or publish and confirm."""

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
from ..config.locks import Need
from ..config.options import Job, Options
from ..config.policies import POLICIES
from ..errors import DuplicateTask
from ..patches import internals
from ..runtime import report
from ..store import Store, Unavailable, locking_store, stand_ins
from ..store.verdicts import Joined, Send
from . import batches, call_options, countdowns, header, late_headers, routers, variants
from .header import Header
from .result import JoinedResult, OwnResult, joined_result
from .wants import shares_results

if TYPE_CHECKING:
    from celery import Task

#: An option of ``apply_async``, for this library's own use: fields for the header.
EXTRA = "singleton_lock_header"
#: What a retry keeps of its header.
_KEPT_BY_RETRIES = ("policy", "errback")

#: The ``apply_async`` of the next class.
Publish = Callable[..., Any]


def send(
    task: Task, own: Options, publish: Publish, args: Any, kwargs: Any, options: dict[str, Any]
) -> OwnResult:
    """This is ``apply_async``."""
    own.check_call(options)
    if (name := options.pop("on_duplicate", None)) is not None:
        options[EXTRA] = {"policy": own.policy_for_call(name).name}
    if own.guarded:
        outgoing = _Outgoing(task, own, args or (), kwargs or {}, options)
        if store := locking_store(task.app):
            return outgoing.send(store, publish, args, kwargs)
    return _marked(publish(args, kwargs, **options))


def _marked(result: Any) -> OwnResult:
    if not hasattr(result, "joined") and isinstance(result, AsyncResult):  # Eager, or a mixin's.
        result.joined = False
    return result  # type: ignore[no-any-return]


class _NeedsNoMessage(Exception):
    """Ends Celery's ``send_task`` once the call's route shows that it has joined a run."""


class _Outgoing:
    """One call of ``apply_async``."""

    _store: Store
    #: What the store has answered; None if it was not asked, or could not say.
    _verdict: Joined | Send | None = None
    _ticket: str | None = None
    #: What a ``locks`` function gave.
    _named: Sequence[Need] | None = None
    #: What Celery would have swallowed, had it been raised in a signal's receiver.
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
        self._before: Header = call_options.retried_header(task, options)
        self._extra: dict[str, Any] = {
            name: self._before.get(name) for name in _KEPT_BY_RETRIES if self._before
        }
        self._extra |= options.pop(EXTRA, {})
        policy = POLICIES[self._extra["policy"]] if self._extra.get("policy") else own.policy
        self._call, job = (args, kwargs), Job(None, ())
        if not self._extra.get("errback"):  # Those arguments are packed. The worker finds its job.
            job = own.job_of_call(args, kwargs, options.get("serializer"), named=())
        self._fits = job.fits
        is_timed = options.get("countdown") is not None or options.get("eta") is not None
        if own.debounce and policy.merges and not is_timed:
            options["countdown"] = countdowns.at_least(own.debounce, task.app)
        self._message = call_options.message_of(task, own, policy, job.identity, options)
        self._message.overrides = bool(self._extra.get("policy"))

    def send(self, store: Store, publish: Publish, args: Any, kwargs: Any) -> OwnResult:
        self._store, message, app = store, self._message, self._task.app
        pretends = bool(stand_ins and app.conf.task_always_eager)  # No worker will get a message.
        listed = store.settings.headers
        heeds_headers = not pretends and (listed or (listed is None and message.policy.merges))
        if routers.may_add_headers(router := self._options.get("router") or app.amqp.router):
            self._router = router
        try:
            if heeds_headers and self._must_claim_late(publish):
                with late_headers.last_look(message.call, self._claim_late):
                    result = self._publish(publish, args, kwargs)
                if self._error:
                    raise self._error
            elif heeds_headers and self._router:
                result = self._claim_once_routed(publish, args, kwargs)
            else:
                if not self._fits:  # Celery's own check, which a call that joins would never reach.
                    internals.check_arguments(self._task, *self._call)
                self._claim(self._options.get("headers"))
                if isinstance(self._verdict, Joined):
                    return self._join(self._verdict)
                if pretends:
                    self._withdraw()
                    return _marked(publish(args, kwargs, **self._options))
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
        message, store, before = self._message, self._store, self._before
        hashes = variants.counted(headers, store.settings)
        variants.set_variant(message, hashes, store.settings)
        variants.warn_of_differences(message, hashes, store.settings)
        if message.is_retry and message.policy.merges:
            message.is_step = before.get("firm", message.is_step and not before)
            rank = before.get("rank") if before.get("job") == message.job else None
            message.place(before.get("gen") or message.call, rank)
        try:
            if message.policy.merges:
                self._verdict = verdict = store.claim(message)
                if verdict.workflow and self._has_ended(verdict.workflow):
                    message = self._message = replace(message, parent=verdict.workflow)
                    self._verdict = verdict = store.claim(message)
                if isinstance(verdict, Send):
                    message.place(verdict.gen, verdict.rank)
            elif message.policy.keeps_order and message.identity and not message.delay:
                message.identify(message.id or uuid())
                self._ticket = store.draw_ticket(message)
        except Unavailable:  # The message goes out all the same, and claims when it arrives.
            if message.policy.replaces and not message.is_retry:
                message.place(None, str(time.time_ns() // 1000))

    def _has_ended(self, task_id: str) -> bool:
        """A workflow's outcome shows a moment before its run can be closed."""
        return shares_results(self._task) and self._task.backend.get_state(task_id) in READY_STATES

    def _must_claim_late(self, publish: Publish) -> bool:
        """Whether the claim has to wait until the message is about to be published."""
        app = self._task.app
        if late_headers.may_come(publish, app):
            return True
        # Under "latest" a claim may shorten the countdown, which a router cannot do.
        return bool(self._router) and (
            self._message.policy.replaces or not late_headers.only_celery_publishes(publish, app)
        )

    def _claim_once_routed(self, publish: Publish, args: Any, kwargs: Any) -> Any:
        """Claims when the router has added its headers. A duplicate still costs no message."""

        def claim(headers: Mapping[str, Any]) -> Header:
            self._claim(headers)
            if isinstance(self._verdict, Joined):
                raise _NeedsNoMessage
            self._ask_for_locks()
            return self._header()

        self._address(claim)
        with suppress(_NeedsNoMessage):
            return publish(args, kwargs, **self._options)

    def _claim_late(self, headers: dict[str, Any], body: Any) -> None:
        try:
            if self._message.identity and isinstance(body, tuple):  # A base class may change these.
                serializer = self._options.get("serializer")
                job = self._own.job_of_call(body[0], body[1], serializer, named=())
                self._message.identity = job.identity
            self._claim(headers)
            headers[HEADER] = self._header()
            if (sooner := self._sooner()) and headers.get("eta"):
                due = datetime.fromisoformat(headers["eta"]) - timedelta(seconds=sooner)
                headers["eta"] = due.isoformat()
        except Exception as error:
            self._error = error

    def _sooner(self) -> float:
        return self._verdict.sooner / 1000 if isinstance(self._verdict, Send) else 0

    def _header(self) -> Header:
        message, verdict = self._message, self._verdict
        more = {"ticket": self._ticket, "parent": message.parent, **self._extra}
        if isinstance(verdict, Joined):
            more |= {"joined": verdict.id, "gen": verdict.gen, "watched": False}
        return header.write(message, self._named, **more)

    def _publish(self, publish: Publish, args: Any, kwargs: Any) -> Any:
        self._ask_for_locks()
        self._address(lambda _: self._header())
        if sooner := self._sooner():
            countdown = countdowns.at_most(self._message.delay - sooner, self._task.app)
            self._options |= {"eta": None, "countdown": countdown}
        return publish(args, kwargs, **self._options)

    def _ask_for_locks(self) -> None:
        """This is put off until the call is known to need a message, where that can be known."""
        if self._own.locks_function and not self._extra.get("errback"):
            self._named = self._own.job_of_call(*self._call, self._options.get("serializer")).locks

    def _address(self, header_for: Callable[[Mapping[str, Any]], Header]) -> None:
        """Puts the task id and the header into the call's options. After a router that may add
        headers, the header is what ``header_for`` makes of those."""
        message, options = self._message, self._options
        if not message.id:
            message.identify(uuid())
        options["task_id"] = options.get("task_id") or message.id
        if self._router:
            options["router"] = routers.HeaderAddingRouter(self._router, header_for)
        options["headers"] = {**(options.get("headers") or {}), HEADER: self._header()}

    def _confirm(self, result: Any) -> OwnResult:
        """Other calls may join the message once it is on the broker."""
        message, verdict = self._message, self._verdict
        was_sent = header.text_of(getattr(result, "id", None)) == message.id  # A mixin may not.
        if was_sent:
            if isinstance(verdict, Send):
                result.message = message
            producer = self._options.get("producer") or self._options.get("publisher")
            batches.once_sent(producer, self._confirm_claim, self._withdraw)
        elif self._ticket:
            self._withdraw()
        return _marked(result)

    def _confirm_claim(self) -> None:
        if isinstance(self._verdict, Send):
            with suppress(Unavailable):
                self._store.confirm(self._message, self._verdict.due)

    def _withdraw(self) -> None:
        if isinstance(self._verdict, Send) or self._ticket:
            self._verdict = self._ticket = None
            with suppress(Unavailable):  # Nobody joins a claim that was never confirmed.
                self._store.finish(None, self._message, "withdrawn")

    def _join(self, verdict: Joined) -> JoinedResult:
        task = self._task
        report.merged(task, None, verdict.id, verdict.trace)
        if self._message.policy.refuses and not call_options.is_tick(self._options):
            raise DuplicateTask(verdict.id, task.name)
        result = joined_result(task, verdict.id)
        result.ignored = self._options.get("ignore_result", task.ignore_result)
        result.finished = verdict.finished
        return result

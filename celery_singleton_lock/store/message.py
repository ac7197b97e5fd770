"""What the scripts know of one call and its message.

The caller builds a ``Message`` from the call's options, and a worker builds one from each delivery.
It has neither the task's arguments nor the broker's message.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal

from ..config.policies import Policy
from ..config.settings import Settings
from ..runtime import tracing
from . import keys
from .encoding import members, ms, quote

#: What a call requires of a run that it is merged into: nothing, to learn whether it succeeded
#: ("outcome"), or its return value too ("value").
Requirement = Literal["outcome", "value"] | None
#: How a message ended. finish.lua says what each means for its run, its followers and its copies.
Outcome = Literal[
    "succeeded", "failed", "ignored", "discarded", "cancelled", "withdrawn", "requeued", "died"
]


@dataclass(slots=True)
class Message:
    task: str
    policy: Policy
    ttl: float
    #: The message's name. Its copies have the same, and each of its retries has a new one.
    call: str
    #: Its task id, as text.
    id: str = ""
    #: The hash that names its job. Without one, as under "allow", the message is a job of its own,
    #: which only its copies share.
    identity: str | None = None
    #: The hash of its counted headers, if it has any. Calls merge only within one variant.
    variant: str | None = None
    #: Whether the variants of its job run one after the other. They do, unless the app has listed
    #: the headers that tell jobs apart in ``singleton_lock_headers``.
    variants_exclude: bool = False
    #: The name of its run, once it has one. That is the name of the run's first message.
    run_name: str | None = None
    #: Under "latest" and "restart", its rank, once it has one. A newer call has a higher rank.
    rank: str | None = None

    requires: Requirement = None
    #: Whether it stores a result in the backend.
    stores_result: bool = False
    #: Whether it has to be sent, and to end under its own task id: the caller chose that id, or it
    #: is a workflow's step or has an errback. It can then follow a run, but never join one.
    needs_own_id: bool = False
    #: Whether it is a step of a workflow, which a newer call never replaces.
    is_step: bool = False
    is_retry: bool = False
    #: The task id of the run whose body made the call. The call is never merged into that run.
    parent: str | None = None
    #: Its queue, exchange, routing key and priority, if the call chose any. A call joins a queued
    #: run only if that has the same route.
    route: str = ""
    #: Seconds until it is due, and until it expires.
    delay: float = 0
    expires: float | None = None
    #: Its Celery stamps, spelled as a revoke by stamp notes them in Redis.
    stamps: Sequence[str] = ()
    #: The tracing span in which it is sent or run. Calls that are merged into its run link to that.
    trace: str | None = field(default_factory=tracing.position)
    min_interval: float = 0
    #: Whether the call chose its own policy. The task's ``min_interval`` then does not apply.
    overrides_policy: bool = False
    max_wait: float = math.inf

    #: Whether it has reached a worker without a run, although its policy merges calls. It came from
    #: ``send_task``, say, or its caller could not reach Redis. deliver.lua then claims one for it.
    unclaimed: bool = False
    is_redelivered: bool = False
    #: Whether a worker has published it again, as one does on the plain path when it has to wait.
    was_republished: bool = False
    #: Whether it has no header, eta or delivery tag to be named by. Its name then comes from its
    #: task id alone, which a sender may use twice. So a marker under that name may be an earlier
    #: call's, and does not prove that this message is a copy.
    name_may_repeat: bool = False
    acks_late: bool = False
    #: For a broadcast message, which gets a new name at each worker: the name that its caller gave
    #: it, and under which its placeholder stands in line.
    sent_as: str | None = None
    #: When its call was made, in microseconds on the server's clock, if its caller was told that. A
    #: cancel ends the calls that were made before it. See also ``cancelling.BEFORE_ANY_CANCEL``.
    sent_at: str | None = None
    #: Without ``sent_at``: for how many seconds it has been counting down at this worker.
    age: float = 0
    #: The tokens of the spanning jobs with which it is cancelled: ``workflow_steps.ended_with``.
    spanned_by: Sequence[str] = ()
    #: Its task's ``lock_wait``.
    lock_wait: float | None = None
    _encoded: str = field(init=False, default="", repr=False)
    _job_keys: Sequence[str] = field(init=False, default=(), repr=False, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the fields by position, without the two caches, to keep the pickle small."""
        return Message, _init_values(self)

    @property
    def job(self) -> str:
        """The last part of its record's key: its identity or else its name, and any variant."""
        identity = self.identity or self.call
        return f"{identity}.{self.variant}" if self.variant else identity

    @property
    def record(self) -> str:
        """The key of its job's record, without the prefix. Each variant has its own."""
        return keys.job(self.task, self.job)

    def assign_run(self, run_name: str | None, rank: str | None) -> None:
        """Stores the run and the rank that it has been given."""
        self.run_name, self.rank, self.unclaimed, self._encoded = run_name, rank, False, ""

    def identify(self, task_id: str) -> None:
        """Sets its task id. A call that joins a run needs none, so one is made only to send it."""
        self.id, self._encoded = task_id, ""

    def job_keys(self) -> Sequence[str]:
        """The keys of its job, in the order in which open_job in _runs.lua takes them. They are
        cached, so its identity and its variant must be set before this is called."""
        if not self._job_keys:
            record = ordered_in = self.record
            names, shared_keys = [keys.REVOKED, record, keys.line(record)], []
            if self.variant:
                shared = keys.job(self.task, self.identity or self.call)
                names.insert(1, keys.variants(shared))
                if self.variants_exclude:
                    ordered_in, shared_keys = shared, keys.with_lines([shared])
            if self.policy.merges:
                names += (keys.order(ordered_in), *shared_keys)
            self._job_keys = names
        return self._job_keys

    def encoded(self, settings: Settings) -> str:
        """The scripts' ``message``, as JSON. It is cached, so once this has been called, change
        the message only through its methods."""
        if not self._encoded:
            flags = _flags_of(self)
            text = _common_members(self.task, self.policy, self.ttl, settings.marker_ttl, flags)
            for name, value in zip(_TEXTS, _texts_of(self), strict=True):
                if value:
                    text += f',"{name}":{quote(value)}'
            if others := self._other_fields():
                text += f",{members(others)}"
            self._encoded = f"{{{text}}}"
        return self._encoded

    def _other_fields(self) -> dict[str, Any]:
        """The fields of the scripts' ``message`` that most messages do not have."""
        fields: dict[str, Any] = {}
        if self.stamps:
            fields["stamps"] = self.stamps
        if self.spanned_by:
            fields["spanned_by"] = self.spanned_by
        if self.variant and self.variants_exclude and self.policy.merges:
            fields["variants_exclude"] = True
        if self.trace and self.policy.merges:
            fields["trace"] = self.trace
        if self.delay >= 0.001:
            fields["delay"] = ms(self.delay)
        if self.min_interval >= 0.001:
            fields["min_interval"] = ms(self.min_interval)
        if self.expires is not None:
            fields["expires"] = ms(self.expires)
        if self.max_wait < math.inf:
            fields["max_wait"] = ms(self.max_wait)
        if self.age:
            fields["age"] = ms(self.age)
        if self.lock_wait is not None:
            fields["lock_wait"] = ms(self.lock_wait)
        return fields


#: Returns a message's fields in the order in which ``Message()`` takes them.
_init_values = attrgetter(*(each.name for each in fields(Message) if each.init))

#: The scripts get these fields as they are, and only if they are set. The texts differ from one
#: message to the next. The flags have few values, so their JSON is cached.
_TEXTS = ("call", "id", "variant", "run_name", "rank", "parent", "route", "sent_as", "sent_at")
_FLAGS = (
    "requires", "stores_result", "needs_own_id", "is_step", "is_retry", "overrides_policy",
    "unclaimed", "is_redelivered", "name_may_repeat", "acks_late", "was_republished",
)  # fmt: skip
_texts_of, _flags_of = attrgetter(*_TEXTS), attrgetter(*_FLAGS)


@lru_cache(maxsize=4096)
def _common_members(
    task: str, policy: Policy, ttl: float, marker_ttl: float, flags: tuple[Any, ...]
) -> str:
    """The part of the scripts' ``message`` that many of a task's messages have in common."""
    fields = {name: value for name, value in zip(_FLAGS, flags, strict=True) if value}
    fields["ttl"] = ms(ttl)
    # Of the policy, the scripts get the traits that are true.
    fields["policy"] = {trait: True for trait, value in policy._asdict().items() if value is True}
    # How long a broker may take to deliver a message again. Markers, and all else that a late
    # delivery has to find, are kept for this long.
    fields["marker_ttl"] = ms(marker_ttl)
    if policy.keeps_order:  # Its placeholder names its task.
        fields["task"] = task
    return members(fields)

"""One call's message, as far as merging goes. The caller and the worker each build it once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from itertools import compress
from operator import attrgetter
from typing import Any, Literal

from ..config.policies import Policy
from ..config.settings import Settings
from ..runtime import tracing
from . import keys
from .encoding import encode, ms

#: What a message wants of a run that it is merged into: to know how that ended, or its value too.
Wants = Literal["outcome", "value"] | None
#: How a message ended. finish.lua says what each means for its run, its followers and its copies.
Outcome = Literal["succeeded", "failed", "ignored", "void", "withdrawn", "requeued", "died"]


@dataclass(slots=True)
class Message:
    task: str
    policy: Policy
    ttl: float
    #: Its own name. Its copies share that, and its retries do not.
    call: str
    #: Its task id, as text.
    id: str = ""
    #: Without one, the message is a job of its own: only its copies duplicate it.
    identity: str | None = None
    #: Sets it apart from calls of the same identity whose headers differ.
    variant: str | None = None
    #: Whether the variants of its job run one after the other. They do unless headers are listed.
    variants_exclude: bool = False
    #: The name of its run, once it has one; and under "latest", its place among the job's calls.
    gen: str | None = None
    rank: str | None = None

    wants: Wants = None
    #: Whether it stores a result.
    stores: bool = False
    #: Whether it must end under its own id, so that it can follow a run but never join one.
    pinned: bool = False
    #: Whether it is a step of a workflow, and so is never replaced.
    is_step: bool = False
    is_retry: bool = False
    #: The task id of the run that made the call, into which it is never merged.
    parent: str | None = None
    #: Its queue and priority, if the call chose any.
    route: str = ""
    #: Seconds until it is due, and until it expires.
    delay: float = 0
    expires: float | None = None
    #: The names under which a revoke by one of its stamps is noted.
    stamps: Sequence[str] = ()
    #: The span in which it is sent or run. Calls that are merged into its run link to that.
    trace: str | None = field(default_factory=tracing.position)
    min_interval: float = 0
    #: Whether the call chose its policy itself. Then the task's ``min_interval`` does not apply.
    overrides: bool = False
    max_wait: float = math.inf

    #: Whether it has reached a worker without a run, and needs one.
    unclaimed: bool = False
    is_redelivered: bool = False
    #: Whether it was published again because it had to wait, as on a broker that cannot hold it.
    was_put_off: bool = False
    #: Whether it has neither a header nor a delivery tag to be named by. Then its name comes from
    #: its task id, and a marker under that name is an earlier call's.
    name_may_repeat: bool = False
    acks_late: bool = False
    #: The name that it was sent under, if each worker has got it from a broadcast under its own.
    sent_as: str | None = None
    _encoded: str = field(init=False, default="", repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Small, and without what can be made again."""
        return Message, _own_fields(self)

    @property
    def job(self) -> str:
        """The identity under which its runs are kept."""
        identity = self.identity or self.call
        return f"{identity}.{self.variant}" if self.variant else identity

    @property
    def record(self) -> str:
        return keys.job(self.task, self.job)

    def place(self, gen: str | None, rank: str | None) -> None:
        """Makes it a message of that run."""
        self.gen, self.rank, self.unclaimed, self._encoded = gen, rank, False, ""

    def identify(self, task_id: str) -> None:
        """A call gets its id only once it has to be sent."""
        self.id, self._encoded = task_id, ""

    def job_keys(self) -> list[str]:
        """The keys that _runs.lua opens a job with."""
        record = self.record
        names = [keys.REVOKED, record, keys.line(record)]
        if self.variant:
            shared = keys.job(self.task, self.identity or self.call)
            names.insert(1, keys.variants(shared))
            if self.variants_exclude and self.policy.merges:
                return [*names, keys.order(shared), shared, keys.line(shared)]
        return [*names, keys.order(record)] if self.policy.merges else names

    def encoded(self, settings: Settings) -> str:
        """The scripts' ``message``."""
        self._encoded = self._encoded or encode(self._fields(settings))
        return self._encoded

    def _fields(self, settings: Settings) -> dict[str, Any]:
        values = _sent_as_they_are(self)
        fields = dict(compress(zip(_SENT_AS_THEY_ARE, values, strict=True), values))
        fields["ttl"], fields["memory"] = ms(self.ttl), ms(settings.memory)
        fields["policy"] = _traits(self.policy)
        if self.policy.keeps_order:
            fields["task"] = self.task
        if self.variant and self.variants_exclude and self.policy.merges:
            fields["variants_exclude"] = True
        if self.trace and self.policy.merges:
            fields["trace"] = self.trace
        if self.delay >= 0.001:
            fields["delay"] = ms(self.delay)
        if self.min_interval >= 0.001:
            fields["interval"] = ms(self.min_interval)
        if self.expires is not None:
            fields["expires"] = ms(self.expires)
        if self.max_wait < math.inf:
            fields["max_wait"] = ms(self.max_wait)
        return fields


#: Those that are unset are left out.
_SENT_AS_THEY_ARE = (
    "call", "id", "variant", "gen", "rank", "wants", "stores", "pinned", "is_step", "is_retry",
    "parent", "route", "stamps", "overrides", "unclaimed", "is_redelivered", "name_may_repeat",
    "acks_late", "sent_as", "was_put_off",
)  # fmt: skip
_sent_as_they_are = attrgetter(*_SENT_AS_THEY_ARE)
_own_fields = attrgetter(*(each.name for each in fields(Message) if each.init))


@cache
def _traits(policy: Policy) -> dict[str, Any]:
    return {trait: True for trait, value in policy._asdict().items() if value is True}

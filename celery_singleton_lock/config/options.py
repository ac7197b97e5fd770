"""Reads and checks a task's options, and works out the identity and the locks of each call."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import ConfigurationError
from ..patches import internals
from . import locks, policies, settings, unread, values
from .forms import CARRIED_AS_IS, as_received
from .functions import Function
from .identity import Identity
from .option_names import NAMES as NAMES
from .parameters import RAW, signature_of
from .policies import POLICIES, Policy

if TYPE_CHECKING:
    from celery import Task

#: By default, ``max_wait`` is this many times a call's countdown, and this many seconds at least.
_MAX_WAIT_FACTOR = _SHORTEST_DEFAULT_MAX_WAIT = 10


class Job(NamedTuple):
    """The identity and the named locks of one call. Under ``"allow"`` there is no identity."""

    identity: str | None
    locks: Sequence[locks.PermitSpec]
    #: Whether the call fits the task's signature.
    fits: bool = True


class Options:
    """The checked options of one task. Creating it raises ``ConfigurationError`` for a wrong
    one."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.name: str = task.name or type(task).__name__
        #: Raises for options of ``apply_async`` that nothing would read.
        self.check_call = unread.CallCheck(task)
        try:
            unread.refuse_attributes(task)
            self._read(task)
        except ConfigurationError as error:
            raise ConfigurationError(f"{self.name}: {error}") from None

    def _read(self, task: Task) -> None:
        self.policy = POLICIES[values.choice("on_duplicate", task.on_duplicate, tuple(POLICIES))]
        unique_on, named = _unbound(task, "unique_on"), _unbound(task, "locks")
        # Celery's built-in tasks inherit from the app's task_cls too, and must never lock.
        if internals.is_celerys_own(task):
            self.policy, named, unique_on = POLICIES["allow"], (), None
        elif not self.policy.excludes and "unique_on" in vars(type(task)) and unique_on is not None:
            raise ConfigurationError(
                f'on_duplicate="{self.policy.name}" has no identity: remove unique_on'
            )
        self.locks = () if callable(named) else locks.declared(named or ())
        #: Whether the task takes any lock. With neither an identity nor a named lock, it is an
        #: ordinary task.
        self.takes_locks = self.policy.excludes or bool(named)
        #: Whether a worker puts the task's messages in line as soon as they arrive, before they get
        #: a pool slot.
        self.takes_ticket_on_arrival = self.policy.keeps_order or bool(named)
        #: Whether working out an identity runs the user's code.
        self.has_identity_function = callable(unique_on)

        self.min_interval = values.seconds("min_interval", task.min_interval or 0)
        self._require("min_interval", self.min_interval or None, "excludes")
        self._max_wait = task.max_wait
        if task.max_wait is not None:
            endless = values.is_infinity(task.max_wait)
            self._max_wait = math.inf if endless else values.seconds("max_wait", task.max_wait)
        self._require("max_wait", self._max_wait, "replaces")
        self.debounce = values.seconds("debounce", task.debounce or 0) if self.takes_locks else 0
        self._require("debounce", self.debounce or None, "merges")
        if self._max_wait is not None and self._max_wait < self.debounce:
            raise ConfigurationError(
                "max_wait cuts every call's debounce short: make it the longer"
            )
        #: Seconds for which a job or a direct call may wait for its locks. None if it is not set.
        self.lock_wait = None
        if (lock_wait := task.lock_wait) is not None:
            is_endless = values.is_infinity(lock_wait)
            self.lock_wait = (
                values.LONGEST if is_endless else values.seconds("lock_wait", lock_wait)
            )
        self.max_hold = None
        if task.lock_ttl is not None:
            self.ttl = values.seconds("lock_ttl", task.lock_ttl, values.SHORTEST_LEASE)
        if task.max_hold is not None:
            self.max_hold = values.seconds("max_hold", task.max_hold, 0.1)
        self.spans_workflow = self.takes_locks and values.flag(
            "spans_workflow", task.spans_workflow
        )
        if self.spans_workflow and not self.max_hold:
            raise ConfigurationError(
                "spans_workflow needs max_hold, as nothing can beat for a step that is queued: "
                "set it to longer than the workflow ever takes"
            )
        if self.spans_workflow and self.policy.restarts:
            raise ConfigurationError(
                'a workflow cannot be restarted: with spans_workflow, use "latest"'
            )
        on_lock_lost = values.choice("on_lock_lost", task.on_lock_lost, ("interrupt", "continue"))
        self.interrupts = on_lock_lost == "interrupt"

        self.identity = Identity(self.name, task.run, unique_on, task.serializer or "json")
        self._used = set(self.identity.uses if self.policy.excludes else ())
        self.locks_function = None
        if callable(named):
            self.locks_function = Function(self.name, "locks", named, self.identity.parameters)
            self._used |= self.locks_function.uses
        for lock in self.locks:
            self._used |= (names := locks.parameters_in(lock.name))
            self.identity.parameters.require(f"the lock {lock.name!r}", names)

    def _require(self, option: str, value: object, trait: str) -> None:
        """Raises if the option is set, and the task's policy lacks the trait that gives it a
        meaning.
        """
        if value is not None and self.takes_locks and not getattr(self.policy, trait):
            names = policies.names_with(trait)
            raise ConfigurationError(
                f'{option} needs on_duplicate={names}, not "{self.policy.name}"'
            )

    @cached_property
    def ttl(self) -> float:
        """The lease in seconds, for a task without ``lock_ttl``. It is read at its first use,
        because the app may be configured after the task is defined.
        """
        return settings.default_ttl(self._task.app.conf)

    def policy_for_call(self, name: object) -> Policy:
        """Reads ``apply_async(on_duplicate=...)``."""
        policy = POLICIES[values.choice(f"{self.name}: on_duplicate", name, tuple(POLICIES))]
        if not self.policy.excludes:
            problem = "has no identity, so a call has no duplicates: remove its on_duplicate"
        elif not policy.excludes:
            problem = 'never overlaps itself, so a call cannot "allow" that: use "wait"'
        elif policy.restarts and not self.policy.restarts:
            problem = 'is not written to be stopped: give the task "restart", or the call "latest"'
        else:
            return policy
        raise ConfigurationError(f"{self.name} {problem}")

    def max_wait(self, countdown: float) -> float:
        """For how many seconds newer calls with this countdown may keep delaying their job."""
        if self._max_wait is not None:
            return float(self._max_wait)
        return max(_MAX_WAIT_FACTOR * countdown, _SHORTEST_DEFAULT_MAX_WAIT)

    def job(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        identity: str | None = None,
        named: Sequence[locks.PermitSpec] | None = None,
    ) -> Job:
        """Returns the job of a message that a worker has received.

        If ``identity`` is given, the ``unique_on`` function is not called. If the ``named`` locks
        are given, the ``locks`` function is not called.
        """
        return self._job(self.identity.parameters.bind(args, kwargs), identity, named)

    def job_of_call(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        serializer: str | None = None,
        named: Sequence[locks.PermitSpec] | None = None,
    ) -> Job:
        """Returns the job of a call, on the caller's side. The arguments that matter are first
        passed through the serializer, so that the caller gets the same job as the worker will.
        """
        task, parameters = self._task, self.identity.parameters
        serializer = serializer or task.serializer
        arguments = parameters.bind(*internals.dump_models(task, args, kwargs, serializer))
        for name in self._used:
            value = arguments.get(name)
            if type(value) not in CARRIED_AS_IS and not parameters.is_default(name, value):
                arguments[name] = as_received(value, serializer)
        return self._job(arguments, None, named)

    def _job(
        self,
        arguments: dict[str, Any],
        identity: str | None,
        named: Sequence[locks.PermitSpec] | None,
    ) -> Job:
        identity = (identity or self.identity.of(arguments)) if self.policy.excludes else None
        if not self.locks_function:
            named = locks.permit_specs(self.locks, arguments) if self.locks else ()
        elif named is None:
            named = self._ask_for_locks(self.locks_function, arguments)
        return Job(identity, named, RAW not in arguments)

    def _ask_for_locks(
        self, function: Function, arguments: dict[str, Any]
    ) -> list[locks.PermitSpec]:
        found = function(arguments)
        if isinstance(found, Iterator):
            found = list(islice(found, locks.MAX_LOCKS + 1))
        try:
            return locks.permit_specs(locks.declared(() if found is None else found))
        except ConfigurationError as error:
            raise ConfigurationError(
                f"{self.name}: in what the locks function gave, {error}"
            ) from None


def _unbound(task: Task, name: str) -> Any:
    """Reads an option that may be a function. Python binds such a function to the task as a method,
    so this undoes the binding, unless the function's first parameter is named ``self``.
    """
    value = getattr(task, name)
    if inspect.ismethod(value) and value.__self__ is task:
        first = next(iter(signature_of(value.__func__).parameters), None)
        return value if first == "self" else value.__func__
    return value

"""The task base class. A call goes this way from ``delay()`` to the release of its locks:

caller   apply_async  -- claim ---> Redis     a duplicate ends here, in one round trip
         publish      ------------> broker    then confirm the claim
worker   __call__     -- deliver -> Redis     run | wait | follow | drop a copy
         heartbeat    -- renew ---> Redis     every third of a lease, all leases at once
         after_return -- finish --> Redis     compare the token, delete, wake who is next
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from . import worker
from .base import P, R, TypedTask
from .config.locks import Lock
from .config.options import Options
from .errors import NoLease
from .locking.holding import call_directly
from .locking.lease import Lease, lease_of
from .merging import errbacks, publish
from .merging.result import OwnResult
from .ops import control
from .ops.cancelling import CancelledCall
from .ops.status import LockStatus
from .worker.pool.run_hooks import trace_of

if TYPE_CHECKING:
    from celery import Celery

#: The parameters of Celery's ``apply_async`` that follow ``args`` and ``kwargs``, in their order.
_POSITIONAL = ("task_id", "producer", "link", "link_error", "shadow")


class SingletonTask(TypedTask[P, R]):
    """A task of which one job runs at a time. A job is the task's name and its arguments.

    Durations are seconds or a ``timedelta``.
    """

    #: The parameters that make the identity: all by default, ``[]`` for one job per task.
    #: Or a function, given as keywords the arguments that it asks for.
    unique_on: Sequence[str] | Callable[..., Any] | None = None

    #: What a call does when the same job is queued or running: ``"join"``, ``"raise"``,
    #: ``"rerun"``, ``"latest"``, ``"restart"``, ``"wait"`` or ``"allow"``. One call can override
    #: it, and ``min_interval`` with it: ``apply_async(on_duplicate="wait")``.
    on_duplicate: str = "join"

    #: For this long after a run has started, new calls still join it, unless it failed. Under a
    #: policy whose calls do not join a running job, runs start at least this far apart instead.
    min_interval: float | timedelta = 0

    #: The countdown of a call that gives none.
    debounce: float | timedelta = 0

    #: Under ``"latest"``, a job starts at most this long after its oldest unserved call. By
    #: default that is ten times the countdown, and 10 s at least; ``math.inf`` turns it off.
    max_wait: float | timedelta | None = None

    #: Resources shared with other jobs, such as ``["account:{account_id}"]``. A job waits for them.
    #: Or a function that returns them, given as keywords the arguments that it asks for.
    locks: Sequence[str | Lock] | Callable[..., Any] = ()

    #: A job that has waited this long for its locks fails with ``LockUnavailable``. With 0 it
    #: waits only for a hand-off that is under way, and by default it waits without end.
    lock_wait: float | timedelta | None = None

    #: How long a lock survives the death of its holder's machine; ``singleton_lock_ttl`` by
    #: default. It does not limit a job: a live worker renews its locks for as long as the job runs.
    lock_ttl: float | timedelta | None = None

    #: After this long, a hung body loses its locks.
    max_hold: float | timedelta | None = None

    #: If the body calls ``self.replace(workflow)``: whether the job counts as running, and keeps
    #: its locks, until that workflow has ended. It needs ``max_hold``.
    spans_workflow: bool = False

    #: ``"interrupt"`` raises ``LockLost`` in a body that loses its lock; ``"continue"`` only logs
    #: and signals.
    on_lock_lost: str = "interrupt"

    def __init__(self) -> None:
        super().__init__()
        Options(self)  # A wrong option fails here, before the task is registered.

    def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *positional: Any,
        **options: Any,
    ) -> OwnResult:
        if positional:
            options.update(zip(_POSITIONAL, positional, strict=False))
        is_retry = options.get("retries") and options.get("task_id") == self.request.id
        if is_retry and (attempt := getattr(self.request, "singleton_attempt", None)):
            attempt.stop_if_cancelled()
        return publish.send(
            self, self.singleton_options, super().apply_async, args, kwargs, options
        )

    def start_strategy(self, app: Celery, consumer: Any, **kwargs: Any) -> Any:
        """Celery's main process calls this for each task, to learn how to make its requests."""
        with worker.watch_requests(self, consumer):
            return super().start_strategy(app, consumer, **kwargs)

    def _call_with_locks(
        self, body: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Takes the locks and calls ``body``. ``base.py`` sends every call of the task here.

        ``body`` includes any ``__call__`` that a subclass defines.
        """
        request = self.request
        trace = trace_of(self, request)
        if not trace or trace.is_called:  # The user's code has called the task as a function.
            return self._call_in_place(partial(body, *args, **kwargs), args, kwargs)
        try:
            attempt = worker.begin(self, request, trace)
            if not attempt:  # This is apply(), or a task with no locks.
                run = partial(trace, body, args, kwargs)
                return self._call_in_place(run, args, kwargs, trace.eager_locks)
            if attempt.is_errback:
                args = errbacks.unpack(self, args)
            if grant := attempt.acquire():  # It raises Ignore if the delivery waits or is dropped.
                return attempt.run(grant, partial(trace, body, args, kwargs))
            trace.followed_state = attempt.followed_state
            return attempt.follow()
        finally:
            trace.releases_after_return = True

    def _call_in_place(
        self,
        body: Callable[[], Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        release_with: ExitStack | None = None,
    ) -> Any:
        """Runs a call that has no message, or that needs no lock, in the calling thread.

        With ``release_with``, the locks are held until that stack is closed.
        """
        own, if_taken = self.singleton_options, None
        # Celery calls an errback directly, perhaps in the main process, which must not wait for a
        # lock. So if a lock is taken, the call is sent as a message.
        if errbacks.is_errback_call(args) and not self.app.conf.task_always_eager:
            if_taken = partial(errbacks.send_later, self, own, args, kwargs)
        return call_directly(self, own, body, args, kwargs, if_taken, release_with)

    def after_return(
        self, status: str, retval: Any, task_id: str, args: Any, kwargs: Any, einfo: Any
    ) -> None:
        """Celery calls this hook only if a class overrides it, and the release depends on that."""
        super().after_return(status, retval, task_id, args, kwargs, einfo)

    def replace(self, sig: Any) -> Any:
        attempt = getattr(self.request, "singleton_attempt", None)
        return attempt.replace(sig, super().replace) if attempt else super().replace(sig)

    def add_to_chord(self, *args: Any, **kwargs: Any) -> Any:
        if attempt := getattr(self.request, "singleton_attempt", None):
            attempt.changed_workflow = True
        return super().add_to_chord(*args, **kwargs)

    @property
    def lease(self) -> Lease:
        """The lease of the running body, with its ``fence``, ``held`` and ``check()``."""
        if found := lease_of(self):
            return found
        if self.app.conf.task_always_eager:
            return Lease()
        raise NoLease(
            f"{self.name} holds no lock here, so it has no lease. For another thread, read "
            "self.lease in the body and pass it on."
        )

    def lock_status(self, /, *args: Any, **kwargs: Any) -> LockStatus:
        """Tells what the job of these arguments is doing or waiting for. It changes nothing.

        The arguments that are no part of the identity may be left out.
        """
        return control.status(self, args, kwargs)

    def cancel_job(self, /, *args: Any, **kwargs: Any) -> list[CancelledCall]:
        """Ends the job of these arguments wherever it is. Its callers get ``TaskRevokedError``.

        The arguments that are no part of the identity may be left out.
        """
        return control.cancel(self, args, kwargs)

    @cached_property
    def singleton_options(self) -> Options:
        return Options(self)

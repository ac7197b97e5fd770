"""Where an attempt begins and ends: Celery calls different hooks for each way that a job can go."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from celery import signals

from ..locking import lease
from .attempt import Attempt, track_started
from .delivery import Delivery

if TYPE_CHECKING:
    from celery.app.task import Context

    from ..task import SingletonTask


def _is_new_delivery(request: Context) -> bool:
    """False for a direct call, also from a body, where it inherits the delivery's request."""
    return not (
        hasattr(request, "singleton_attempt") or request.called_directly or request.is_eager
    )


def begin(task: SingletonTask) -> Attempt | None:
    """None for a direct call, and for a task that takes no lock."""
    request = task.request
    if not _is_new_delivery(request):
        return None
    request.headers, request.singleton_attempt = request.headers or {}, None
    if not task.singleton_options.guarded:
        track_started(task, request)
        return None
    attempt = request.singleton_attempt = Attempt(task, request)
    return attempt


def release(task: SingletonTask, state: str | None) -> None:
    request = task.request
    if attempt := getattr(request, "singleton_attempt", None):
        attempt.release(state)  # If a soft time limit lands in this, task_postrun does it again.
        request.singleton_attempt = None
    elif _is_new_delivery(request):  # It failed before its attempt, in before_start for one.
        request.singleton_attempt = None
        _abandon(task, request)


def _abandon(task: SingletonTask, request: Context) -> None:
    """Frees whatever a message has that will not run."""
    if task.singleton_options.guarded and (delivery := Delivery.if_valid(task, request)):
        lease.release(delivery.store, delivery)


@signals.task_postrun.connect  # type: ignore[untyped-decorator]
def _release_where_after_return_is_skipped(task: Any, state: str | None = None, **_: Any) -> None:
    if hasattr(task, "singleton_options"):
        release(task, state)


@signals.task_revoked.connect  # type: ignore[untyped-decorator]
def _abandon_revoked(sender: Any, request: Any, terminated: bool = False, **_: Any) -> None:
    if hasattr(sender, "singleton_options") and not terminated:
        _abandon(sender, request)

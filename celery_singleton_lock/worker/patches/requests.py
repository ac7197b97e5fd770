"""The checks for ``worker/request.py`` and ``worker/events.py``, which are installed anew with
each task's strategy, at each connection to the broker."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from kombu.utils.imports import symbol_by_name

from . import patch
from .checks import expect_attributes, expect_module_to_use, expect_parameters, expect_settable

#: The methods of Celery's ``Request`` that ``WatchedRequest`` overrides.
OVERRIDDEN = (
    *("on_accepted", "on_failure", "on_timeout", "acknowledge", "reject"),
    *("revoked", "maybe_expire", "terminate", "cancel"),
)


@patch("Task.Request", essential=True)
def check_request_class(tasks: Iterable[Any], mixin: type) -> None:
    """Only a request's methods see a job start, time out or lose its child, so ``mixin`` is put in
    front of each task's request class. Its workflow is read from the private ``_payload``.

    If Celery changes them: requests stay Celery's own, and a job waits in its pool slot.
    """
    from celery.worker.request import Request

    expect_module_to_use("celery.worker.strategy", "Request")
    expect_attributes(Request, *OVERRIDDEN, "on_success", "_payload", "request_dict", "message")
    expect_attributes(Request, "acknowledged", "time_start", "worker_pid", "delivery_info")
    expect_settable(Request, "expires")
    expect_parameters(Request.on_timeout, "soft", "timeout")
    expect_parameters(Request.on_failure, "send_failed_event", "return_ok")
    for base in {symbol_by_name(task.Request) for task in tasks}:
        if not issubclass(base, mixin):
            type(base.__name__, (mixin, base), {})  # It raises if the two cannot be combined.


@patch("EventDispatcher.send", essential=True)
def check_events() -> None:
    """Monitors must not hear that a job has started while it waits for its locks. So a request's
    ``eventer`` is replaced, and the dispatcher's ``send`` while a strategy starts.

    If Celery changes them: requests stay Celery's own, and a job waits in its pool slot.
    """
    from celery.events import EventDispatcher
    from celery.worker.request import Request

    expect_attributes(EventDispatcher, "send")
    expect_module_to_use("celery.events.dispatcher", "enabled", "groups")
    expect_module_to_use("celery.worker.strategy", "event_dispatcher", "send")
    expect_attributes(Request, "send_event")
    expect_settable(Request, "eventer")

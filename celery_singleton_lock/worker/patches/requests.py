"""How ``SingletonRequest`` is mixed into a task's requests, and what is read from a message before
Celery or the pool has read it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import kombu
from celery.app.task import Context
from kombu.utils.imports import symbol_by_name

from ...patches.checks import (
    Changed,
    expect_attributes,
    expect_module_to_use,
    expect_parameters,
    expect_settable,
    replace,
)
from . import patch

#: The methods of Celery's ``Request`` that ``SingletonRequest`` overrides. ``check_request_class``
#: checks that they exist, so add any new override here.
OVERRIDDEN = (
    *("on_accepted", "on_failure", "on_timeout", "acknowledge", "reject"),
    *("revoked", "maybe_expire", "terminate", "cancel"),
)


@patch("Task.Request", essential=True)
def check_request_class(tasks: Iterable[Any], mixin: type) -> None:
    """Only a request's methods see a job start, time out or lose its child, so ``mixin`` is put in
    front of each task's request class. It sets the request's ``acknowledged``, ``time_start``,
    ``worker_pid`` and ``expires``, and ``context_of`` reads the private ``_payload``.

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


@contextmanager
def mixing_into_requests(task: Any, mixin: type, **attributes: object) -> Iterator[None]:
    """A strategy that is started in here makes requests that have ``mixin`` and ``attributes``.

    A strategy reads ``task.Request`` once, as it starts. The task's own class is put back
    afterwards, because the new one refers to this worker and would keep it alive after its end.
    """
    base = symbol_by_name(task.Request)
    bases = (base,) if issubclass(base, mixin) else (mixin, base)
    own, task.Request = task.Request, type(base.__name__, bases, attributes)
    try:
        yield
    finally:
        task.Request = own


def wrap_on_success(cls: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps ``on_success`` if this subclass of the mixin defines one.

    Celery's strategy derives a last class from the request class, whose ``on_success`` does not
    call ``super()``. A method of that name in the mixin would therefore never run.
    """
    if on_success := vars(cls).get("on_success"):
        cls.on_success = wrap(on_success)


@patch("Backend.mark_as_retry")
def check_retry_state(app: Any) -> None:
    """``Request.cancel`` stores ``RETRY`` even over the outcome of a job that has just ended. From
    Celery 5.6 on a parameter prevents that, but also skips ``on_retry`` and ``task_retry``. So
    ``without_retry_state`` replaces the backend's method for the length of that call.

    If Celery changes it: a job that ends during a cold shutdown can be left in ``RETRY``, as in
    plain Celery. The worker takes the plain path.
    """
    expect_module_to_use("celery.worker.request", "mark_as_retry")
    with _replacing_mark_as_retry(app.backend, None):
        pass


@contextmanager
def without_retry_state(request: Any) -> Iterator[None]:
    """The backend's ``mark_as_retry`` stores nothing for this request during the block. If that
    method cannot be replaced, which ``check_retry_state`` has reported, the block runs anyway."""
    with ExitStack() as stack:
        with suppress(Changed, AttributeError):
            stack.enter_context(_replacing_mark_as_retry(request.task.backend, request.id))
        yield


@contextmanager
def _replacing_mark_as_retry(backend: Any, skipped_id: str | None) -> Iterator[None]:
    """During the block, the backend skips ``RETRY`` for this one task id, and stores it for any
    other. The check at start-up passes None, and so skips none."""

    def mark_others(task_id: str, *args: Any, **kwargs: Any) -> Any:
        return None if task_id == skipped_id else mark_as_retry(task_id, *args, **kwargs)

    expect_attributes(backend, "mark_as_retry")
    mark_as_retry = backend.mark_as_retry
    replace(backend, "mark_as_retry", lambda _: mark_others)
    try:
        yield
    finally:
        backend.mark_as_retry = mark_as_retry


def context_of(request: Any) -> Context:
    """A worker's request as its task will see it in ``self.request``. Its callbacks, errbacks,
    chain and chord are only in ``_payload``, the decoded body. Each call makes a new ``Context``,
    so what is set on it does not reach the task. ``testing/fake_worker.py`` uses this too."""
    return Context(request.request_dict, called_directly=False, **(request._payload[2] or {}))


@patch("Message.accept")
def check_message_class() -> None:
    """``task_name_of`` may have to decode a message before kombu's consumer has given it the list
    of accepted content types. It sets that list first, as kombu does.

    If kombu changes it: the worker takes the plain path.
    """
    expect_attributes(kombu.Message, "accept", "payload")


def task_name_of(message: Any, consumer: Any) -> Any:
    """The task that a message names. It raises if the message cannot be read, and
    ``SingletonStep._should_hold`` then leaves the message to Celery."""
    if name := message.headers.get("task"):
        return name
    # Under Celery's protocol 1 the name is in the body. Kombu keeps a body once it is decoded, so
    # decoding it here without ``accept`` would let in a content type that the app has barred.
    message.accept = consumer.task_consumer.accept
    return message.payload["task"]

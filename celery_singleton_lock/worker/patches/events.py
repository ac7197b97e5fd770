"""How Celery's task events are intercepted. ``main/events.py`` decides which of them to delay."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...patches.checks import expect_attributes, expect_module_to_use, expect_settable
from . import patch

#: A ``celery.events.EventDispatcher``.
Dispatcher = Any
Send = Callable[..., None]


@patch("EventDispatcher.send", essential=True)
def check_events() -> None:
    """Monitors must not hear that a job has started while it waits for its locks. So
    ``SingletonRequest`` replaces its own ``eventer``, and ``replacing_send`` the dispatcher's
    method.

    If Celery changes them: requests stay Celery's own, and a job waits in its pool slot.
    """
    from celery.events import EventDispatcher
    from celery.worker.request import Request

    expect_attributes(EventDispatcher, "send")
    expect_module_to_use("celery.events.dispatcher", "enabled", "groups")
    expect_module_to_use("celery.worker.strategy", "event_dispatcher", "send")
    expect_attributes(Request, "send_event")
    expect_settable(Request, "eventer")


def sends_task_events(dispatcher: Dispatcher) -> bool:
    """Whether task events are on at this moment. A monitor can turn them on at any time."""
    if not (dispatcher and dispatcher.enabled):
        return False
    return not dispatcher.groups or "task" in dispatcher.groups


@contextmanager
def replacing_send(dispatcher: Dispatcher, wrap: Callable[[Send], Send]) -> Iterator[None]:
    """A task's strategy that is started in here sends "task-received" through ``wrap(send)``.

    A strategy reads ``dispatcher.send`` once, as it starts. The method is put back afterwards, so
    the strategies of other tasks are not affected.
    """
    if not dispatcher:
        yield
        return
    send = dispatcher.send
    dispatcher.send = wrap(send)
    try:
        yield
    finally:
        dispatcher.send = send

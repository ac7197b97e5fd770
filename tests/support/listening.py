"""Has a worker listen for commands before it says that it is ready.

Celery says so first. On Redis it subscribes only in its loop's first turn, and under gevent and
eventlet a greenlet does so later, on any broker. A revoke that is sent in between is lost.
"""

import contextlib
from typing import Any

from harness import wait_until
from tests.support import TIMEOUT


def listen_for_commands(sender: Any, **_: Any) -> None:
    """A receiver of ``worker_ready``, which Celery sends just before it logs "ready"."""
    # Not at the top: an app that uses Sentry must set it up before the consumer is imported.
    from celery.worker.consumer import Control

    control = next((step for step in sender.steps if isinstance(step, Control)), None)
    if control is None:
        return
    box = control.box
    if control.is_green:
        wait_until(
            lambda: box.consumer and not _has_yet_to_subscribe(box.node.channel),
            "the worker to listen for commands",
            timeout=TIMEOUT,
            interval=0.005,
        )
    elif _has_yet_to_subscribe(channel := box.node.channel):
        with contextlib.suppress(*sender.connection_errors):  # The loop meets the error again.
            channel.connection.cycle._register_LISTEN(channel)


def _has_yet_to_subscribe(channel: Any) -> bool:
    """Only a Redis channel can. On RabbitMQ, commands wait in a queue that the consumer has."""
    return hasattr(type(channel), "subclient") and not channel.subclient.subscribed

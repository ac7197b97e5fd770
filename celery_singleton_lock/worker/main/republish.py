"""Replaces a message with a copy, where the worker cannot keep it unacknowledged any longer."""

from __future__ import annotations

import logging
import random
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...config.headers import HEADER
from ...runtime import report
from ..brokers import Broker

if TYPE_CHECKING:
    from ...store.verdicts import Wait
    from .request import SingletonRequest

#: The longest countdown, in seconds, after which a job on the plain path asks for its locks again.
_LONGEST_COUNTDOWN = 4


def countdown_for(request: SingletonRequest, verdict: Wait) -> float:
    """Seconds for which a job waits on the plain path: a random time, so that the jobs of one lock
    do not all ask together. It is at least 1, and at most 2, then 3, then ``_LONGEST_COUNTDOWN``,
    as the job is published again. Only under ``lock_wait`` can the verdict's ``lasts`` shorten
    it."""
    times_republished = request.header.get("put_offs", 0)
    longest: float = min(2 + times_republished, _LONGEST_COUNTDOWN)
    if verdict.lasts and request.task.singleton_options.lock_wait is not None:
        longest = min(longest, max(verdict.lasts / 1000, 1))  # ``lock_wait`` may end then.
    return random.uniform(1, longest)


def republish(
    broker: Broker, request: SingletonRequest, on_failure: Callable[[], None], countdown: float = 0
) -> None:
    """Publishes a copy of the request's message in the background. The original is acknowledged
    once the broker has confirmed the copy. Otherwise it stays here, and ``on_failure`` is called,
    perhaps under the broker's mutex, so it must not take the waiters' mutex. A copy may arrive even
    then. This serves both a job that waits on the plain path and a running job (``RunningJobs``),
    and changes no phase."""

    def conclude(is_confirmed: bool) -> None:
        """Takes the broker's answer. After a confirmation there is nothing to do, as the broker's
        class has acknowledged the original."""
        if not is_confirmed:
            text = "cannot be published again, and stays with this worker"
            report.about(logging.WARNING, "not_put_off", request.task, request.id, text)
            on_failure()

    if not (delivery := request.delivery()):
        conclude(is_confirmed=False)
        return
    request.was_republished = True
    header = delivery.header_for_copy()
    broker.replace_with_copy(request.message, {HEADER: header}, conclude, countdown)

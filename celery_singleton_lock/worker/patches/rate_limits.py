"""Celery's ``rate_limit``, which the consumer applies to each delivery."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from kombu.utils.limits import TokenBucket

from ...patches.checks import expect_module_to_use, replace
from . import patch
from .kombu_messages import KombuMessage


@patch("Consumer._limit_task")
def exempt_from_rate_limits(consumer: Any, is_exempt: Callable[[KombuMessage], bool]) -> None:
    """Each delivery counts against its task's ``rate_limit``. A message that the library has moved
    on RabbitMQ must not, since its original already has. An exempt message gets a new, full bucket
    of its own. A copy that is published on the plain path is not exempt.

    If Celery changes it: the worker takes the plain path.
    """

    def limit(original: Callable[..., Any], request: Any, bucket: Any, tokens: int) -> Any:
        return original(request, TokenBucket(1) if is_exempt(request.message) else bucket, tokens)

    names = ("_limit_task", "_limit_post_eta")
    expect_module_to_use("celery.worker.strategy", *names)
    for name in names:
        replace(consumer, name, lambda old: partial(limit, old))

"""What the test helpers replace on a user's app, for the length of one test."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from typing import Any
from unittest import mock

from celery import Celery


@contextmanager
def replaced_producer_and_clock(
    app: Celery, producer: Any, now: Callable[[], datetime]
) -> Iterator[None]:
    """Has the app publish each message with ``producer``, and compute due times from ``now()``.

    Celery has no setting for either. ``mock`` checks that the app has both methods, so if Celery
    renames one, the user's test fails at its start with ``AttributeError``.
    """
    with mock.patch.multiple(
        app, producer_or_acquire=lambda _=None: nullcontext(producer), now=now
    ):
        yield


@contextmanager
def replaced_backend(app: Celery, backend: Any) -> Iterator[None]:
    """Gives the app this result backend in every thread. Other apps keep their own.

    Celery keeps an app's backend for each thread, so the property on the app's class is replaced.
    If Celery changes that property, the user's test fails with ``AttributeError``.
    """
    usual = type(app).backend
    replacement = property(lambda each: backend if each is app else usual.fget(each))
    with mock.patch.object(type(app), "backend", replacement):
        yield

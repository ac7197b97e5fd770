"""Reads ``task_always_eager``, which every call needs, and a test may change at any time."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from celery.app.utils import Settings
from celery.utils.text import match_case

from . import patch
from .checks import expect_attributes


@patch("the app's settings")
def check_settings() -> None:
    """``app.conf`` tries each spelling of a setting's name in each of its undocumented ``maps``,
    and catches a ``KeyError`` for each miss. That would take a tenth of a duplicate call's time, so
    the library looks in those maps itself.

    If Celery changes them: a call of a singleton task raises ``AttributeError`` as it reads them.
    """
    expect_attributes(Settings({}), "maps", "changes", "prefix")


def is_eager(app: Any) -> bool:
    """Whether ``task_always_eager`` is on. It is off if no map has a true value under any spelling.
    Otherwise Celery is asked, because only it knows which of several values counts."""
    conf = app.conf
    # Until the app has loaded its configuration, ``changes`` is an object that loads it when read.
    if type(conf) is not Settings or type(conf.changes) is not dict:
        return bool(conf.task_always_eager)
    names = _spellings(conf.prefix)
    for values in conf.maps:
        for name in names:
            # A settings module's map raises and catches two exceptions for each get() that misses.
            if name in values and values[name]:  # noqa: RUF019
                return bool(conf.task_always_eager)
    return False


@lru_cache
def _spellings(prefix: str | None) -> tuple[str, ...]:
    """The setting's name, its name in Celery 3, and its name in the app's ``namespace``."""
    names = "task_always_eager", "CELERY_ALWAYS_EAGER"
    return (*names, match_case(prefix + names[0], prefix)) if prefix else names

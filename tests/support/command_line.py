"""Runs ``celery singleton`` in the test's own process, which saves starting Python each time."""

import json
from types import SimpleNamespace
from typing import Any

from celery import Celery
from click.testing import CliRunner, Result

from celery_singleton_lock.config.locks import PermitSpec
from celery_singleton_lock.ops.cli import singleton
from celery_singleton_lock.store import Holder, store_of
from celery_singleton_lock.store.verdicts import Granted

PREFIX = "{singleton}:1:"


def cli(app: Celery, *words: str) -> Result:
    return CliRunner().invoke(
        singleton, words, obj=SimpleNamespace(app=app), catch_exceptions=False
    )


def data(app: Celery, *words: str) -> Any:
    return json.loads(cli(app, *words, "--json").stdout)


def abandon(app: Celery, *names: str, ttl: float = 600, token: str = "abandoned") -> Holder:
    """Takes locks as a process that dies at once: nothing renews or releases them."""
    holder = Holder(token, [PermitSpec(name) for name in names], ttl)
    assert isinstance(store_of(app).acquire(holder), Granted)
    return holder

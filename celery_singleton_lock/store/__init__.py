"""The lock store: its keys, its scripts and its connections to Redis."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ..config.settings import Settings
from ..patches.eager import is_eager
from .holder import Holder, Restorable, random_name, waiter_name
from .message import Message, Outcome, Requirement
from .server import BadKey, Unavailable
from .store import Store
from .wakeups import Wakeups

if TYPE_CHECKING:
    from celery import Celery

__all__ = [
    "BadKey",
    "Holder",
    "Message",
    "Outcome",
    "Requirement",
    "Restorable",
    "Store",
    "Unavailable",
    "Wakeups",
    "fake_stores",
    "locking_store",
    "random_name",
    "store_of",
    "waiter_name",
]

_stores: WeakKeyDictionary[Celery, Store] = WeakKeyDictionary()

#: The test helpers put their fake store here. The last one then serves every app.
fake_stores: list[Store] = []


def store_of(app: Celery) -> Store:
    """The app's one store, which is made on first use and connects only when it must."""
    if fake_stores:
        return fake_stores[-1]
    return _stores.get(app) or _stores.setdefault(app, Store(Settings.of(app)))


def locking_store(app: Celery) -> Store | None:
    """The app's store, or None if no locks are to be taken. That is so under ``task_always_eager``,
    unless the test helpers are on."""
    return None if is_eager(app) and not fake_stores else store_of(app)

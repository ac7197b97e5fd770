"""Keeps the other libraries' keys in memory while this library's test helpers are on."""

from __future__ import annotations

import importlib
from typing import Any
from weakref import WeakKeyDictionary

from ..store import Store, fake_stores

_fake_clients: WeakKeyDictionary[Store, Any] = WeakKeyDictionary()


def fake_client() -> Any:
    """A fakeredis client that is empty for each use of ``singleton_locks``. None outside one."""
    if not fake_stores:
        return None
    if fake_stores[-1] not in _fake_clients:
        fakeredis = importlib.import_module("fakeredis")
        client = fakeredis.FakeRedis(server=fakeredis.FakeServer(), decode_responses=True)
        _fake_clients[fake_stores[-1]] = client
    return _fake_clients[fake_stores[-1]]

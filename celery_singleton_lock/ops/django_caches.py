"""Finds the Django caches that are in the same Redis database as the locks, for ``doctor``.

Their URLs are not compared, because one server has many: host names, addresses, a socket file or a
Sentinel. Instead each cache is asked, with its own settings, for the locks' epoch. Only the locks'
database has that value.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from ..store import Store

#: Seconds that a cache has to answer. Its own settings often have no timeout.
_TIMEOUT = 2


def compare_with_locks(store: Store) -> Iterator[tuple[str, bool | Exception]]:
    """For each Redis cache: its alias, and whether it is in the locks' database, or the error that
    kept it from answering. Yields nothing outside a Django project.
    """
    conf = sys.modules.get("django.conf")
    for alias, params in conf.settings.CACHES.items() if conf and conf.settings.configured else ():
        try:
            if clients := _clients_for_writes(params):
                yield alias, any(_has_epoch(client, store) for client in clients)
        except Exception as error:  # A cache's backend and options can run any of the user's code.
            yield alias, error


def _clients_for_writes(params: Mapping[str, Any]) -> list[Any]:
    """The redis-py clients on which the cache's ``clear()`` would run ``FLUSHDB``. There are none
    unless its backend is Django's ``RedisCache``, django-redis's, or a subclass of either.
    """
    backend = import_module("django.utils.module_loading").import_string(params["BACKEND"])
    modules, location = {cls.__module__ for cls in backend.__mro__}, params.get("LOCATION", "")
    if "django_redis.cache" in modules:
        connected = backend(location, params).client.connect()
        # django-redis's ShardClient has a client for each of its servers.
        return list(connected.values()) if isinstance(connected, dict) else [connected]
    if (builtin := "django.core.cache.backends.redis") in modules:
        servers = re.split("[;,]", location) if isinstance(location, str) else location
        cache = sys.modules[builtin].RedisCacheClient(servers, **params.get("OPTIONS", {}))
        return [cache.get_client(write=True)]
    return []


def _has_epoch(client: Any, store: Store) -> bool:
    pool = client.connection_pool
    own = {
        "socket_timeout": _TIMEOUT,
        "socket_connect_timeout": _TIMEOUT,
        "decode_responses": False,
    }
    connection = pool.connection_class(**pool.connection_kwargs | own)
    try:
        connection.send_command("HGET", store.server.epoch_key, "id")
        return bool(connection.read_response() == store.server.epoch)
    finally:
        connection.disconnect()

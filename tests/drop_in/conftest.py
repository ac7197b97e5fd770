from importlib import import_module

import pytest

from harness import RedisServer
from tests.support import need


@pytest.fixture(scope="module")
def shared_server():
    """One Redis for all the tests of a module, which flush it themselves."""
    need("redis-server", "valkey-server")
    with RedisServer() as server:
        yield server


@pytest.fixture(autouse=True)
def forget_the_real_packages_clients(monkeypatch):
    """Each keeps its first client for the life of the process. They are imported only here, since
    the environments that run just the "core" tests do not have them."""
    monkeypatch.setattr(import_module("celery_once.backends.redis"), "redis", None)
    monkeypatch.setattr(import_module("celery_singleton.backends"), "_backend", None)

"""What docs/django.md says of a Redis that Celery shares with Django's cache.

That workers refuse ``allkeys-*``, and that a running job's lock survives ``volatile-*``, is tested
in tests/store/test_eviction.py.
"""

import os
import runpy
import subprocess
import sys

import pytest
from celery import Celery
from kombu.exceptions import OperationalError

from celery_singleton_lock import LockUnavailable, SingletonTask, hold
from harness import network_guard
from tests.support import TIMEOUT
from tests.support.pages import block_with

pytestmark = pytest.mark.leaves_keys

#: Writes 10 MB to the cache, where the server has room for 4 MB.
FILL = "for key in range(1000): cache.set(str(key), 'x' * 10_000, timeout={timeout})"


@pytest.fixture
def settings_file(redis_server, tmp_path, monkeypatch):
    monkeypatch.setenv("REDIS_SERVER", redis_server.url.removesuffix("/0"))
    path = tmp_path / "settings.py"
    path.write_text(block_with("django.md", "# settings.py"))
    return path


@pytest.fixture
def in_django(settings_file):
    """Runs a statement that uses Django's ``cache``, and gives what it wrote to stderr.

    It runs in a process of its own, because importing Django adds a base to every later singleton.
    """

    def in_django(statement):
        return subprocess.run(
            [sys.executable, "-c", f"from django.core.cache import cache\n{statement}"],
            cwd=settings_file.parent,
            env=network_guard.passed_on(os.environ | {"DJANGO_SETTINGS_MODULE": "settings"}),
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            check=False,
        ).stderr

    return in_django


@pytest.fixture
def policy():
    return "volatile-lru"


@pytest.fixture
def app(settings_file, redis_server, policy):
    """An app with the page's settings, one queued job and one stored result."""
    redis_server.client.config_set("maxmemory-policy", policy)
    redis_server.client.config_set("maxmemory", "4mb")
    with Celery() as app:
        app.config_from_object(runpy.run_path(str(settings_file)), namespace="CELERY")
        app.test_is_over = True  # Its results must not try to unsubscribe once Redis has gone.

        @app.task(base=SingletonTask, name="reindex")
        def reindex(article): ...

        reindex.delay(7)
        app.backend.store_result("earlier", 1, "SUCCESS")
        yield app


def test_clearing_the_cache_harms_celery_only_in_the_same_database(
    app, in_django, settings_file, redis_server
):
    keys = set(redis_server.client.keys())

    assert in_django("cache.clear()") == ""
    with hold("account:7", wait=0, app=app):
        assert keys < set(redis_server.client.keys())

    mistake = 'CACHES["default"] |= {"LOCATION": CELERY_BROKER_URL, "KEY_PREFIX": "shop"}'
    settings_file.write_text(settings_file.read_text() + mistake)
    assert in_django("cache.clear()") == ""
    assert redis_server.client.keys() == []
    with pytest.raises(LockUnavailable), hold("account:7", wait=0, app=app):
        pass


@pytest.mark.parametrize("policy", ["volatile-ttl"])
def test_a_volatile_policy_evicts_results_but_no_lock_or_queue(app, in_django, redis_server):
    with hold("account:7", app=app):
        keys = set(redis_server.client.keys())
        # This policy evicts what expires first, so it is sure to reach the result, which has a day.
        assert in_django(FILL.format(timeout=7 * 86400)) == ""
        assert keys - set(redis_server.client.keys()) == {"celery-task-meta-earlier"}
    assert app.tasks["reindex"].delay(7).joined


@pytest.mark.parametrize(("policy", "timeout"), [("noeviction", 300), ("volatile-lru", None)])
def test_entries_that_cannot_be_evicted_stop_the_cache_and_celery(app, in_django, timeout):
    assert "maxmemory" in in_django(FILL.format(timeout=timeout))

    with pytest.raises(OperationalError, match="maxmemory"):
        app.tasks["reindex"].delay("x" * 200_000)

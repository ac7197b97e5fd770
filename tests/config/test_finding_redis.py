"""Where the locks go, with and without settings."""

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask
from tests.support import journal
from tests.support.apps import make_app
from tests.support.leaks import library_keys


@shared_task(base=SingletonTask)
def job(secret=None):
    journal.work(gate="go")


@pytest.mark.core
@pytest.mark.parametrize(
    ("on_redis", "expected"),
    [
        (["broker_url"], "broker_url"),
        (["result_backend"], "result_backend"),
        (["broker_url", "result_backend"], "broker_url"),
        (["broker_url", "result_backend", "singleton_lock_url"], "singleton_lock_url"),
    ],
    ids=str,
)
def test_the_setting_comes_first_then_the_broker_then_the_backend(start_redis, on_redis, expected):
    servers = {setting: start_redis() for setting in on_redis}
    urls = {setting: server.url for setting, server in servers.items()}

    with make_app({"broker_url": "memory://", "task_ignore_result": True} | urls):
        assert job.delay().id == job.delay().id

    assert [name for name, server in servers.items() if library_keys(server.client)] == [expected]


@pytest.mark.settings(singleton_lock_prefix="shop")
def test_every_key_lies_under_the_prefix_and_holds_no_argument(celery_setup, lock_server):
    job.delay("hunter2")
    journal.wait_started()

    keys = lock_server.client.keys()
    assert library_keys(lock_server.client)
    assert [key for key in keys if not key.startswith("{shop}:1:") or "hunter2" in key] == []

"""A mistake gives one clear error, which says what to change."""

from datetime import timedelta

import pytest

from celery_singleton_lock import ConfigurationError, IdentityError, SingletonTask
from tests.support.apps import make_app


@pytest.fixture
def app_without_redis():
    return make_app({"broker_url": "memory://", "result_backend": "cache+memory://"})


def define(app, **options):
    @app.task(base=SingletonTask, lazy=False, shared=False, **options)
    def sync(account_id, full=False):
        pass

    return sync


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"on_duplicate": "skip"}, ["on_duplicate", "skip", "join", "raise"]),
        ({"on_lock_lost": "ignore"}, ["on_lock_lost", "interrupt", "continue"]),
        ({"unique_on": ["acount_id"]}, ["unique_on", "acount_id", "account_id"]),
        ({"unique_on": 7}, ["unique_on"]),
        ({"lock_ttl": 0}, ["lock_ttl"]),
        ({"lock_ttl": -1}, ["lock_ttl"]),
        ({"lock_ttl": "soon"}, ["lock_ttl"]),
        ({"lock_ttl": float("nan")}, ["lock_ttl"]),
        ({"max_hold": timedelta(seconds=-1)}, ["max_hold"]),
        ({"min_interval": -1}, ["min_interval"]),
        ({"min_interval": 5, "on_duplicate": "allow", "locks": "a"}, ["min_interval", "join"]),
        ({"locks": ["tenant:{tenant}"]}, ["tenant"]),
        ({"locks": [7]}, ["locks"]),
    ],
    ids=str,
)
def test_a_wrong_option_fails_when_the_task_is_defined(app_without_redis, options, words):
    with pytest.raises(ConfigurationError) as caught:
        define(app_without_redis, **options)

    assert [word for word in words if word not in str(caught.value)] == []


def test_durations_can_be_timedeltas(app_without_redis):
    minute = timedelta(minutes=1)

    assert define(app_without_redis, lock_ttl=minute, max_hold=minute, min_interval=minute).name


def test_with_no_redis_anywhere_a_call_names_the_setting(app_without_redis):
    sync = define(app_without_redis)

    with pytest.raises(ConfigurationError, match="singleton_lock_url"):
        sync.delay(1)


@pytest.mark.worker(count=0)
def test_an_argument_with_no_stable_form_raises_at_the_call(celery_setup):
    sync = define(celery_setup.app, serializer="pickle")

    with pytest.raises(IdentityError, match="unique_on") as caught:
        sync.delay(object())

    assert "account_id" in str(caught.value)
    assert celery_setup.queued() == []


@pytest.mark.worker(count=0)
def test_a_call_with_the_wrong_arguments_raises_type_error_as_on_any_task(celery_setup):
    sync = define(celery_setup.app)

    with pytest.raises(TypeError, match="account_id"):
        sync.delay()
    assert celery_setup.queued() == []

"""``doctor`` finds what is wrong with the server or the app, and says what to change."""

from datetime import timedelta

import pytest
from celery import shared_task
from celery.schedules import crontab
from kombu import Queue

from celery_singleton_lock import SingletonTask
from celery_singleton_lock.ops.doctor import examine
from tests.support import decorators
from tests.support.command_line import PREFIX, abandon, cli, data


@shared_task(base=SingletonTask, name="report", min_interval=300)
def report():
    pass


def troubles(app):
    """The level of each check that is not ok. A busy machine may add latency."""
    findings = [found for found in data(app, "doctor")["findings"] if found["level"] != "ok"]
    assert all(found["advice"] for found in findings)
    return {found["check"]: found["level"] for found in findings if found["check"] != "latency"}


@pytest.mark.core
def test_a_sound_setup_passes_and_its_password_is_not_shown(app, start_redis):
    server = start_redis("--requirepass", "secret")
    app.conf.singleton_lock_url = server.url.replace("//", "//:secret@")
    told = cli(app, "doctor")
    assert told.exit_code == 0
    assert troubles(app) == {}
    for check in ("version", "latency", "eviction", "memory", "persistence", "replication"):
        assert f"  {check}  " in told.stdout
    assert f"{server.host}:{server.port}" in told.stdout
    assert "secret" not in told.output


@pytest.mark.parametrize(("accepted", "level", "code"), [(False, "fault", 1), (True, "warning", 0)])
def test_eviction_of_locks_is_a_fault_unless_accepted(app, lock_server, accepted, level, code):
    lock_server.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    app.conf.singleton_lock_allow_eviction = accepted
    assert troubles(app) == {"eviction": level}
    assert cli(app, "doctor").exit_code == code


def test_a_full_server_and_past_evictions_are_found(app, lock_server):
    lock_server.client.set("cached", 1, ex=600)
    lock_server.client.config_set("maxmemory-policy", "volatile-lru", "maxmemory", 1)
    assert troubles(app) == {"evicted keys": "warning", "memory": "warning"}
    lock_server.client.config_set("maxmemory-policy", "noeviction")
    assert troubles(app)["memory"] == "fault"


def test_a_server_that_is_down_is_a_fault_and_the_app_is_still_checked(app, lock_server):
    lock_server.stop()
    app.conf.task_always_eager = True
    assert troubles(app) == {"server": "fault", "eager": "warning"}


@pytest.mark.first_install
def test_a_replica_is_a_fault(app, lock_server, redis_server):
    lock_server.client.replicaof(redis_server.host, redis_server.port)
    assert cli(app, "doctor").exit_code == 1
    assert "read only replica" in cli(app, "doctor").stdout


def test_a_server_that_bars_info_and_config_is_only_a_warning(app, lock_server):
    lock_server.client.execute_command("ACL", "SETUSER", "default", "-info", "-config")
    assert troubles(app) == {"info": "warning"}


def test_a_slow_server_is_a_warning(app, lock_proxy):
    lock_proxy.latency = 0.06
    app.conf.singleton_lock_ttl = 30
    levels = {found["check"]: found["level"] for found in data(app, "doctor")["findings"]}
    assert levels["latency"] == "warning"


@pytest.mark.leaves_keys
def test_keys_that_would_never_end_are_found_and_not_touched(app, redis_server):
    abandon(app, "a")
    redis_server.client.persist(f"{PREFIX}lock:a")
    redis_server.client.set(f"{PREFIX}notes", 1)
    told = cli(app, "doctor").stdout
    assert "1 with a missing or unwanted TTL" in told
    assert "1 key under the prefix with no deadline" in told
    assert redis_server.client.ttl(f"{PREFIX}lock:a") == -1


@pytest.mark.parametrize(("limit", "found"), [(3000, {}), (4000, {"visibility": "warning"})])
def test_a_visibility_timeout_under_a_time_limit_is_a_warning(app, limit, found):
    app.conf.task_time_limit = limit
    assert troubles(app) == found


def test_min_interval_at_a_beat_period_is_a_warning(app):
    for schedule in (300, timedelta(minutes=5), crontab(minute="*/5")):
        app.conf.beat_schedule = {"tick": {"task": "report", "schedule": schedule}}
        assert troubles(app) == {"min_interval": "warning"}
    for schedule in (10, 600, crontab(minute=0, hour=3)):
        app.conf.beat_schedule = {"tick": {"task": "report", "schedule": schedule}}
        assert troubles(app) == {}


@pytest.mark.settings(result_backend="rpc://")
def test_a_backend_whose_results_cannot_be_shared_is_a_warning(app):
    assert troubles(app) == {"results": "warning"}


@pytest.mark.settings(broker_url="memory://", result_backend=None)
def test_an_app_without_redis_is_told_which_setting_to_add(app):
    told = cli(app, "doctor")
    assert told.exit_code == 2
    assert "Set singleton_lock_url" in told.output


@pytest.mark.parametrize("option", [{"unique_on": []}, {"min_interval": 5}, {"max_hold": 5}])
def test_an_option_on_a_task_without_the_base_class_is_found(app, option):
    @app.task(lazy=False, shared=False, **option)
    def forgetful():
        pass

    assert troubles(app) == {"base": "warning"}


@pytest.mark.parametrize(
    ("decorator", "options", "words"),
    [
        ("with_db_unseen", {"unique_on": ["account"]}, "account, and its wrapper may move"),
        ("with_db_unseen", {"locks": ["{account}"], "on_duplicate": "allow"}, "of account, and"),
        ("with_db_unseen", {}, "of full, and"),
        ("with_db", {"unique_on": lambda account: account}, "account, and its wrapper moves"),
        ("with_db", {}, None),
        ("with_db_unseen", {"unique_on": ["region"]}, None),
        ("with_db_declared", {"unique_on": ["account"]}, None),
        ("timed", {"unique_on": ["account"], "autoretry_for": [OSError], "pydantic": True}, None),
    ],
)
def test_a_wrapper_that_may_move_an_argument_that_matters_is_found(app, decorator, options, words):
    @app.task(base=SingletonTask, lazy=False, shared=False, **options)
    @getattr(decorators, decorator)
    def sync(db, account, full=False, *, region="eu"):
        pass

    assert troubles(app) == ({"positions": "warning"} if words else {})
    if words:
        assert words in cli(app, "doctor").stdout


def test_it_names_the_queue_arguments_by_which_rabbitmq_can_drop_a_job(app):
    app.conf.singleton_lock_url, app.conf.broker_url = app.conf.broker_url, "amqp://unused"
    app.conf.task_queues = [
        Queue("celery", queue_arguments={"x-delivery-limit": 3}),
        Queue("reports", message_ttl=60, queue_arguments={"x-max-length": 10}),
        Queue("own", auto_delete=True, queue_arguments={"x-delivery-limit": 3}),
    ]

    @app.task(base=SingletonTask)
    def report(): ...

    own, reports = (each.found for each in examine(app) if each.check == "queue limits")

    assert "'own' has x-delivery-limit" in own
    assert "'reports' has x-message-ttl and x-max-length" in reports

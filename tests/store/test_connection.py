"""Each request gets its own reply, though nobody waits for some."""

import pytest
import redis

from celery_singleton_lock import LockUnavailable, SingletonTask, hold
from celery_singleton_lock.store import store_of

pytestmark = [pytest.mark.core, pytest.mark.leaves_keys]


@pytest.fixture
def job(app):
    @app.task(base=SingletonTask, ignore_result=True, lazy=False, shared=False)
    def job(number):
        pass

    job.delay(0)  # connects, and loads the scripts
    return job


def connections(redis_server):
    return redis_server.client.info("stats")["total_connections_received"]


def test_each_call_gets_its_own_reply(job, redis_server):
    before = connections(redis_server)

    firsts = [job.delay(number) for number in range(1, 6)]
    seconds = [job.delay(number) for number in range(1, 6)]

    assert [(each.joined, each.id) for each in seconds] == [(True, each.id) for each in firsts]
    assert connections(redis_server) == before


def test_an_error_that_nobody_waited_for_is_not_taken_for_the_next_reply(app, job, redis_server):
    first, store, before = job.delay(1), store_of(app), connections(redis_server)
    store.run("confirm", (), {}, wait=False)  # It lacks its key.

    assert job.delay(1).id == first.id
    assert connections(redis_server) == before


def test_a_command_does_not_get_the_reply_to_a_confirmation(app, job):
    job.delay(1)

    assert store_of(app).pool.command("ECHO", "mine") == b"mine"


def test_a_refusal_names_its_cause(app, job, redis_server):
    redis_server.client.config_set("maxmemory", 1)

    with pytest.raises(LockUnavailable, match="OutOfMemoryError"), hold("a", wait=0, app=app):
        pass


@pytest.mark.settings(singleton_lock_options={"protocol": 3})
def test_a_new_epoch_is_noticed_whatever_protocol_the_options_ask_for(job, redis_server):
    redis_server.client.flushall()

    assert job.delay(1).id == job.delay(1).id


def test_a_pool_of_the_users_own_keeps_its_protocol(app, redis_server):
    pool = redis.ConnectionPool.from_url(redis_server.url, protocol=3, socket_timeout=10)
    app.conf.singleton_lock_options = {"connection_pool": pool}
    store = store_of(app)
    store.revoke(["before"])
    redis_server.client.flushall()

    store.revoke(["after"])

    assert redis_server.client.zrange("{singleton}:1:revoked", 0, -1) == ["after"]


@pytest.mark.settings(singleton_lock_prefix="100%d é")
def test_a_percent_sign_in_a_key_is_only_text(app, redis_server):
    with hold("%b%s", app=app):
        assert redis_server.client.exists("{100%d é}:1:lock:%b%s")

"""The sweep deletes what has lapsed and nothing else, by hand or hourly in the workers."""

import os

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask, hold
from celery_singleton_lock.config.locks import PermitSpec
from celery_singleton_lock.store import Holder, admin, store_of
from celery_singleton_lock.store.verdicts import Wait
from celery_singleton_lock.worker.main import sweeper
from tests.support import TIMEOUT, wait_until
from tests.support.command_line import PREFIX, abandon, cli, data
from tests.support.epochs import write_old_epoch

if "SWEEP_EVERY" in os.environ:  # in a worker
    sweeper.EVERY, sweeper.FIRST_AFTER = float(os.environ["SWEEP_EVERY"]), 0.1


@shared_task(base=SingletonTask, name="nightly", min_interval=600)
def nightly():
    pass


@pytest.fixture
def volatile(redis_server):
    """A client of a server on which keys must carry no TTL."""
    redis_server.client.config_set("maxmemory-policy", "volatile-lru")
    return redis_server.client


def leave_lapsed(app, *names):
    abandon(app, *names, ttl=0.01)
    wait_until(lambda: not admin.look(store_of(app), [f"lock:{names[0]}"]).entries)


@pytest.mark.core
def test_only_what_has_lapsed_is_deleted_and_each_removal_is_named(volatile, app):
    leave_lapsed(app, "dead\n")
    volatile.set(f"{PREFIX}ran:call:old", '{"ends": 1}')
    volatile.set(f"{PREFIX}ran:gen:new", '{"ends": 9999999999999}')
    volatile.zadd(f"{PREFIX}revoked", {"old": 1})
    volatile.set("someone else's", 1)
    with hold("alive", ttl=600):
        before = set(volatile.keys())
        assert "would be deleted: lock:dead\\n\n" in cli(app, "sweep", "--dry-run").stdout
        assert set(volatile.keys()) == before
        told = cli(app, "sweep")
        gone = {key.removeprefix(PREFIX) for key in before - set(volatile.keys())}
    assert gone == {"lock:dead\n", "ran:call:old", "revoked"}
    assert told.stdout.count("deleted: ") == 3
    assert told.stdout.endswith("5 keys checked: 3 deleted, 0 repaired.\n")


def test_a_lock_that_is_taken_again_after_the_scan_is_kept(volatile, app, monkeypatch):
    leave_lapsed(app, "busy")
    pages = list(admin._scan(store_of(app)))
    assert pages == [["lock:busy"]]
    monkeypatch.setattr(admin, "_scan", lambda store: pages)
    with hold("busy", ttl=600):
        assert data(app, "sweep")["deleted"] == []
        assert volatile.exists(f"{PREFIX}lock:busy")


@pytest.mark.leaves_keys
def test_a_line_is_deleted_only_once_its_waiters_are_dead(volatile, app):
    store = store_of(app)
    for name, ticket_ttl in (("deserted", 0.01), ("awaited", 600)):
        abandon(app, name)
        holder = Holder("ticket", [PermitSpec(name)], 600, waiter="host/1/x")
        assert isinstance(store.acquire(holder, ticket_ttl=ticket_ttl), Wait)
    volatile.zadd(f"{PREFIX}line:lock:orphan", {"ticket": 1})
    wait_until(lambda: len(admin.look(store, ["lock:deserted"]).entries) == 1)
    assert sorted(data(app, "sweep")["deleted"]) == ["line:lock:deserted", "line:lock:orphan"]
    assert "1 waiting" in cli(app, "why", "awaited").stdout


@pytest.mark.leaves_keys
def test_ttls_are_repaired_to_suit_the_eviction_policy(app, redis_server):
    client, key = redis_server.client, f"{PREFIX}lock:a"
    abandon(app, "a")
    client.persist(key)
    assert data(app, "sweep", "--dry-run")["repaired"] == ["lock:a"]
    assert client.ttl(key) == -1
    assert data(app, "sweep")["repaired"] == ["lock:a"]
    assert 500 < client.ttl(key) <= 600
    assert data(app, "sweep")["repaired"] == []

    client.config_set("maxmemory-policy", "volatile-lru")
    store_of(app).pool.read_epoch()
    assert data(app, "sweep")["repaired"] == ["lock:a"]
    assert client.ttl(key) == -1


@pytest.mark.leaves_keys
def test_a_stranger_under_the_prefix_is_named_and_left_alone(app, redis_server):
    strangers = ["lock:a string", "notes", "ran:call:not json"]
    redis_server.client.mset({PREFIX + name: "x" for name in strangers})
    assert sorted(data(app, "sweep")["foreign"]) == strangers
    assert redis_server.client.exists(*(PREFIX + name for name in strangers)) == 3
    assert data(app, "list")["locks"] == []


@pytest.mark.leaves_keys
@pytest.mark.parametrize("prefix", ["a*", "a?", "[ab]b", "a\\b"])
def test_a_prefix_is_never_a_pattern(volatile, app, prefix):
    app.conf.singleton_lock_prefix = prefix
    write_old_epoch(volatile, prefix)
    leave_lapsed(app, "mine")
    volatile.hset("{ab}:1:lock:theirs", "state", '{"ends": 1}')
    assert data(app, "sweep") == {
        "dry_run": False,
        "checked": 1,
        "deleted": ["lock:mine"],
        "repaired": [],
        "foreign": [],
    }
    assert volatile.exists("{ab}:1:lock:theirs")


def test_a_large_keyspace_is_scanned_in_steps_with_progress(volatile, app, monkeypatch):
    monkeypatch.setattr(admin, "PAGE", 10)
    volatile.mset({f"foreign:{n}": 1 for n in range(2000)})
    leave_lapsed(app, *map(str, range(100)))
    told = cli(app, "sweep")
    assert "About 1,000 keys scanned" in told.output
    assert "100 deleted" in told.stdout
    assert "cmdstat_keys" not in volatile.info("commandstats")


def test_a_full_server_can_still_be_swept(volatile, app):
    leave_lapsed(app, "dead")
    volatile.config_set("maxmemory", 1)
    assert admin.claim_sweep(store_of(app), 3600)[0]
    assert data(app, "sweep")["deleted"] == ["lock:dead"]


def test_one_asker_in_each_period_gets_the_turn(app):
    store = store_of(app)
    assert admin.claim_sweep(store, 0.01)[0]
    wait_until(lambda: admin.claim_sweep(store, 3600)[0])
    mine, left = admin.claim_sweep(store, 3600)
    assert not mine
    assert 3500 < left <= 3600


@pytest.mark.worker(count=0, concurrency=1)
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_worker_sweeps_by_itself_and_logs_no_lock_name(volatile, celery_setup, pool):
    leave_lapsed(celery_setup.app, "customer:private")
    celery_setup.start_worker(env={"SWEEP_EVERY": "3600"})
    celery_setup.wait_for_log("Swept 1 keys: 1 deleted")
    assert "Deleted 'lock:...'" in celery_setup.logs()
    assert "private" not in celery_setup.logs()


@pytest.mark.worker(count=0, pool="threads")
def test_a_worker_leaves_the_sweep_to_whoever_has_the_turn(volatile, celery_setup):
    leave_lapsed(celery_setup.app, "dead")
    assert admin.claim_sweep(store_of(celery_setup.app), 3600)[0]
    celery_setup.start_worker(env={"SWEEP_EVERY": "0.1"})

    def greetings():
        return volatile.info("commandstats")["cmdstat_eval"]["calls"]

    enough = greetings() + 6
    wait_until(lambda: greetings() > enough, timeout=TIMEOUT)
    assert volatile.exists(f"{PREFIX}lock:dead")
    volatile.hdel(f"{PREFIX}epoch", "sweep")
    celery_setup.wait_for_log("1 deleted")


@pytest.mark.worker(pool="threads", env={"SWEEP_EVERY": "0.2"})
def test_a_worker_notices_a_changed_eviction_policy(celery_setup, redis_server):
    client = redis_server.client
    nightly.delay().get(TIMEOUT)
    [key] = client.keys(f"{PREFIX}job:*")
    assert client.ttl(key) > 0
    client.config_set("maxmemory-policy", "volatile-lru")
    wait_until(lambda: client.ttl(key) == -1, timeout=TIMEOUT)
    client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    celery_setup.wait_for_log("Redis now has maxmemory-policy allkeys-lru")

"""A Redis that doubles as a cache must not evict a lock."""

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.leaks import library_keys

pytestmark = [pytest.mark.worker(count=0, concurrency=2)]


@shared_task(base=SingletonTask, locks=["ledger"])
def post(name, gate=None):
    journal.work(name, gate=gate)
    return name


def limit(server, policy, memory="4mb"):
    server.client.config_set("maxmemory-policy", policy)
    server.client.config_set("maxmemory", memory)


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-random"])
def test_a_worker_refuses_a_policy_that_evicts_any_key(celery_setup, lock_server, policy):
    limit(lock_server, policy)

    worker = celery_setup.start_worker(wait=False)

    assert worker.wait() != 0
    for words in (policy, "noeviction", "singleton_lock_allow_eviction"):
        assert words in worker.logs()
    assert "Traceback" not in worker.logs()


@pytest.mark.parametrize(
    ("memory", "extra_settings"),
    [("4mb", {"singleton_lock_allow_eviction": True}), (0, {})],
    ids=["it is allowed", "memory is unlimited"],
)
def test_a_worker_accepts_that_policy_if(celery_setup, lock_server, memory):
    limit(lock_server, "allkeys-lru", memory)
    celery_setup.start_worker()

    assert post.delay("ran").get(TIMEOUT) == "ran"


def test_the_policy_is_found_where_config_is_barred(celery_setup, lock_server):
    limit(lock_server, "allkeys-lfu")
    lock_server.client.execute_command("ACL", "SETUSER", "default", "-config")

    worker = celery_setup.start_worker(wait=False)

    assert worker.wait() != 0
    assert "allkeys-lfu" in worker.logs()


@pytest.mark.settings(singleton_lock_ttl=100)
@pytest.mark.parametrize("policy", ["volatile-lru", "volatile-ttl"])
def test_a_flood_of_cache_keys_evicts_no_lock(celery_setup, lock_server, policy):
    limit(lock_server, policy)
    celery_setup.start_worker()
    holder = post.delay("holder", gate="go")
    journal.wait_started()
    waiter = post.delay("waiter")
    celery_setup.wait_for_log("waits for")
    client = lock_server.client
    keys = set(client.keys())
    assert library_keys(client)

    for number in range(3000):
        client.set(f"cache:{number}", "x" * 10_000, ex=3600)

    assert client.info("stats")["evicted_keys"] > 2000
    assert keys <= set(client.keys())
    assert post.delay("holder", gate="go").id == holder.id
    journal.open("go")
    assert (holder.get(TIMEOUT), waiter.get(TIMEOUT)) == ("holder", "waiter")
    assert journal.max_overlap() == 1
    assert [key for key in client.keys("{*") if client.ttl(key) > 0] == []

"""A Redis that doubles as a cache must not evict a lock."""

import re

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask, hold
from harness import Proxy
from tests.support import TIMEOUT, journal
from tests.support.command_line import PREFIX, data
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


class Service(Proxy):
    """Stands in for a hosted server, whose ``INFO`` has other lines about ``maxmemory``."""

    lines = ""

    async def _read(self, source, sink):
        def same_length(found):
            return self.lines.encode().ljust(len(found[0]) - 2, b"#") + b"\r\n"

        return re.sub(rb"(maxmemory\w*:.*\r\n)+", same_length, await super()._read(source, sink))


@pytest.fixture
def service(celery_setup, lock_server):
    with Service(lock_server.port) as service:
        celery_setup.configure(singleton_lock_url=service.url)
        yield service


@pytest.mark.settings(singleton_lock_ttl=30)
def test_a_worker_refuses_a_policy_that_is_not_known_to_be_safe(celery_setup, service):
    service.lines = "maxmemory_policy:optimistic-volatile\r\n"

    worker = celery_setup.start_worker(wait=False)

    assert worker.wait() != 0
    assert "optimistic-volatile" in worker.logs()


@pytest.mark.parametrize(
    ("policy", "memory", "level", "has_ttl"),
    [
        ("optimistic-volatile", None, "fault", False),
        ("eviction", 0, "fault", False),
        ("volatile-new", 2**30, "fault", False),
        ("allkeys-lru", None, "fault", True),
        ("volatile-lru", None, "ok", False),
        ("noeviction", None, "ok", True),
        (None, None, "warning", False),
    ],
)
@pytest.mark.settings(singleton_lock_ttl=30)
def test_only_known_policies_are_safe_or_give_keys_a_ttl(
    app, lock_server, service, policy, memory, level, has_ttl
):
    facts = {"maxmemory": memory, "maxmemory_policy": policy}
    service.lines = "".join(f"{k}:{v}\r\n" for k, v in facts.items() if v is not None)

    with hold("ledger"):
        assert lock_server.client.exists(f"{PREFIX}lock:ledger")
        assert (lock_server.client.pttl(f"{PREFIX}lock:ledger") > 0) is has_ttl
    levels = {found["check"]: found["level"] for found in data(app, "doctor")["findings"]}
    assert levels["eviction"] == level

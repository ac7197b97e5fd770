"""The store for Celery's loop gives up on a reply early, and loses nothing by that."""

import time
from contextlib import closing, suppress

import pytest

from celery_singleton_lock.store import Unavailable, store_of
from celery_singleton_lock.store.loop_store import LoopStore
from tests.support import TIMEOUT, wait_until

pytestmark = pytest.mark.core

REVOKED = "{singleton}:1:revoked"


@pytest.fixture
def store(app, lock_proxy):
    with closing(LoopStore(store_of(app))) as store:
        store.start()
        yield store


def answers(store):
    with suppress(Unavailable):
        return store.pool.command("PING")


def test_writes_that_failed_arrive_before_any_later_request(store, lock_proxy, lock_store):
    lock_proxy.refuse()
    for name in "abc":
        store.revoke([name])
    assert not answers(store)

    lock_proxy.heal()
    wait_until(lambda: answers(store), "Redis to answer")

    assert lock_store.client.zrange(REVOKED, 0, -1) == list("abc")


@pytest.mark.settings(singleton_lock_options={"socket_timeout": TIMEOUT})
def test_it_learns_to_wait_for_a_distant_server(store, lock_proxy):
    connection, started = store.pool.connection, time.monotonic()
    lock_proxy.blackhole()
    assert not answers(store)
    assert time.monotonic() - started < TIMEOUT  # It did not wait for the socket's timeout.

    lock_proxy.latency = 0.75
    assert lock_proxy.latency >= 3 * connection.reply_within
    lock_proxy.heal()

    wait_until(lambda: all(answers(store) for _ in range(3)), "three replies in a row")

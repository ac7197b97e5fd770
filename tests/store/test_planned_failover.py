"""After a planned Sentinel failover, the old master still answers for a while."""

import time

import pytest

from celery_singleton_lock.store import store_of
from harness import SentinelGroup
from tests.store import LONG_TIMEOUTS
from tests.support import TTL, need

pytestmark = pytest.mark.leaves_keys


def test_a_process_that_holds_no_lock_leaves_the_old_master_within_the_grace_period(app):
    need("redis-server", "valkey-server")
    with SentinelGroup() as group:
        app.conf.singleton_lock_url = group.url
        app.conf.singleton_lock_options = LONG_TIMEOUTS | {
            "master_name": group.NAME,
            "sentinel_kwargs": LONG_TIMEOUTS,
        }
        store = store_of(app)
        store.revoke(["before"])

        group.fail_over()
        time.sleep(TTL / 2)
        store.revoke(["after"])

        assert "after" in group.replica.client.zrange("{singleton}:1:revoked", 0, -1)

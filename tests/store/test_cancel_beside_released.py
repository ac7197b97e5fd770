"""A worker of the last release knows nothing of a cancel, and must stay safe beside it."""

import pytest

from celery_singleton_lock.store import cancelling
from tests.support.released_store import ReleasedStore
from tests.support.stage import JOB, WAITER, kind

pytestmark = pytest.mark.leaves_keys


@pytest.mark.parametrize("policy", ["rerun", "latest", "wait"])
def test_its_waiter_is_woken_and_waits_for_the_cancelled_body(stage, monkeypatch, policy):
    current, stage.store = stage.store, ReleasedStore(stage.store.settings, monkeypatch)
    running = stage.start(stage.send(policy))
    waiting = stage.deliver(stage.send(policy))
    wakeups = current.wakeups(WAITER)

    cancelling.cancel(current, JOB, whole_job=True, stops_running=True)

    woken = set()
    while waiting.holder.token not in woken:
        heard = wakeups.wait(10)
        assert heard
        woken |= {token for token, _ in heard}
    wakeups.close()
    assert stage.renew(running)
    assert stage.ask(waiting) == "wait"
    stage.finish(running)
    stage.store = current
    assert stage.ask(waiting) == "cancelled"
    assert kind(stage.deliver(stage.send(policy)).verdict) == "granted"

"""Redis comes back with data that is a few seconds old, as from a snapshot or a late replica."""

import pytest

from celery_singleton_lock.store import keys
from tests.support.stage import LEASE, kind

pytestmark = pytest.mark.leaves_keys


def snapshot(stage):
    return {key: stage.client.dump(key) for key in stage.client.keys("{*")}


def restart_from(stage, saved):
    """The keys are as they were saved, and the epoch names a server that this one is not."""
    stage.client.delete(*stage.client.keys("{*"))
    for key, value in saved.items():
        stage.client.restore(key, 0, value)
    epoch = stage.store.server.key(keys.EPOCH)
    stage.client.hset(epoch, "id", stage.client.hget(epoch, "id") + "-before-the-restart")
    stage.store.pool.read_epoch()


def run_in_turn(stage, deliveries):
    for delivery in deliveries:
        assert stage.ask(delivery) == "granted"
        stage.finish(delivery)


def test_jobs_that_finished_after_the_snapshot_cost_a_line_one_grace_period_in_all(stage):
    line = [stage.deliver(stage.send("wait")) for _ in range(8)]
    saved = snapshot(stage)
    run_in_turn(stage, line[:5])
    stage.wait(3)

    restart_from(stage, saved)
    for waiting in reversed(line[5:]):  # Each keeps its number, in whatever order they ask.
        assert stage.ask(waiting) == "wait"
    for _ in range(int(LEASE)):
        stage.wait(1)
        assert line[5].holder.token not in stage.renew_tickets()
    stage.wait(1)

    assert stage.renew_tickets() == [line[5].holder.token]
    run_in_turn(stage, line[5:])


def test_a_line_that_had_ended_since_the_snapshot_holds_up_no_later_call(stage):
    line = [stage.deliver(stage.send("wait")) for _ in range(3)]
    saved = snapshot(stage)
    run_in_turn(stage, line)

    restart_from(stage, saved)
    stage.wait(60)

    assert kind(stage.deliver(stage.send("wait")).verdict) == "granted"

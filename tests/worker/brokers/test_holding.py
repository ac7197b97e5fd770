"""Holding messages beside the prefetch window, and giving them back."""

import signal
import time

import psutil
import pytest

from tests.support import TIMEOUT, journal, wait_until
from tests.support.brokers import on_brokers
from tests.worker.brokers.probe import (
    SETTINGS,
    arrivals,
    ask,
    job,
    pause,
    plain,
    send_waiters,
    wait_for_the_broker,
)

pytestmark = [
    pytest.mark.settings(**SETTINGS, worker_cancel_long_running_tasks_on_connection_loss=False),
    pytest.mark.worker(concurrency=2, args=["--prefetch-multiplier=2"]),
    pytest.mark.leaves_keys,
]
WINDOW = 4


def in_order(broker, ids):
    """A quorum queue requeues in an order of its own."""
    return sorted(ids) if broker.kind == "quorum" else ids


@pytest.mark.core
@on_brokers("redis")
def test_waiters_take_no_room_where_prefetching_is_disabled(celery_setup, broker):
    celery_setup.worker.stop()
    worker = celery_setup.start_worker(settings={"worker_disable_prefetch": True})
    ids = send_waiters(20)
    plain.delay().get(TIMEOUT)
    assert ask(worker, "arrivals") == ids


@on_brokers("redis", "classic")
def test_a_message_that_is_taken_up_or_acknowledged_leaves_no_room_behind(celery_setup, broker):
    with celery_setup.app.connection_for_write() as connection:
        if broker.kind == "classic" and connection.qos_semantics_matches_spec:
            pytest.skip("this RabbitMQ has per-consumer prefetch only")
    ids = send_waiters(20)
    arrivals(celery_setup.worker, 20)
    ask(celery_setup.worker, "acknowledge", *ids[1:])
    ask(celery_setup.worker, "take_prefetch_slot", ids[0])
    if broker.kind == "classic":
        wait_until(lambda: not ask(celery_setup.worker, "plans_an_adjustment"), "the adjustment")
    wait_for_the_broker(celery_setup.worker)
    for _ in range(WINDOW):
        plain.delay("never")
    broker.wait_for(ready=1, unacknowledged=WINDOW)
    time.sleep(0.2)
    assert broker.counts() == (1, WINDOW)


@on_brokers("classic", "per-consumer")
def test_a_window_with_room_costs_no_request(celery_setup, broker):
    job.delay("go")
    journal.wait_started()
    before = broker.proxy.requests
    send_waiters(2)
    celery_setup.wait_for_log("] received", count=3)
    time.sleep(0.7)
    assert broker.proxy.requests == before


@pytest.mark.parametrize(
    ("broker_server", "pool"),
    [
        ("redis", "prefork"),
        ("redis", "gevent"),
        ("classic", "gevent"),
        ("quorum", "prefork"),
        ("per-consumer", "prefork"),
    ],
    indirect=["broker_server"],
)
def test_what_a_paused_worker_gives_back_goes_to_another_in_order(celery_setup, broker, pool):
    first = celery_setup.worker
    ids = send_waiters(10)
    arrivals(first, 10)
    pause(first)
    send_later = job.apply_async(["go"], task_id="later")
    ask(first, "give_back", *ids)
    broker.wait_for(ready=11, unacknowledged=0)

    second = celery_setup.start_worker(pool="prefork")
    assert in_order(broker, arrivals(second, 11)) == in_order(broker, [*ids, send_later.id])
    ask(first, "acknowledge", *ids)  # too late: they are the other's now
    assert broker.counts() == (0, 11)

    ask(first, "resume")
    ask(second, "pause")
    ask(second, "give_back", *ids)
    assert sorted(arrivals(first, 20)[10:]) == ids


@pytest.mark.parametrize(
    ("broker_server", "pool"),
    [
        *(("redis", pool) for pool in ("prefork", "threads", "eventlet")),
        ("classic", "threads"),
        ("quorum", "prefork"),
        ("per-consumer", "gevent"),
    ],
    indirect=["broker_server"],
)
def test_a_warm_shutdown_gives_back_at_once_and_acknowledges_as_it_drains(
    celery_setup, broker, pool
):
    worker = celery_setup.worker
    job.delay("short")
    job.delay("long")
    journal.wait_started(count=2)
    send_waiters(110)  # enough for RabbitMQ to get them in a transaction
    arrivals(worker, 112)

    worker.signal(signal.SIGTERM)

    broker.wait_for(ready=110, unacknowledged=2)
    journal.open("short")
    broker.wait_for(ready=110, unacknowledged=1)
    journal.open("long")
    assert worker.wait() == 0
    broker.wait_for(ready=110, unacknowledged=0)
    assert "Traceback" not in worker.logs()


@on_brokers("redis", "per-consumer")
def test_an_idle_worker_gets_a_stopping_workers_messages_in_order(celery_setup, broker):
    ids = send_waiters(110)
    arrivals(celery_setup.worker, 110)
    idle = celery_setup.start_worker()
    celery_setup.worker.signal(signal.SIGTERM)
    assert arrivals(idle, 110) == ids


@on_brokers("classic")
@pytest.mark.settings(broker_heartbeat=1)
@pytest.mark.worker(pool="threads")
def test_a_drain_that_outlasts_the_heartbeat_keeps_its_messages(celery_setup, broker):
    job.delay("go")
    journal.wait_started()
    celery_setup.worker.signal(signal.SIGTERM)
    time.sleep(5)
    assert broker.counts() == (0, 1)


@on_brokers("quorum")
@pytest.mark.worker(count=0)
@pytest.mark.settings(probe_keeps_bodies=True)
def test_a_message_is_not_lost_to_the_delivery_limit(celery_setup, broker):
    broker.set_policy(delivery_limit=1)
    worker = celery_setup.start_worker()
    (only,) = send_waiters(1)
    for count in range(1, 5):
        arrivals(worker, count)
        ask(worker, "give_back", only)
    assert arrivals(worker, 5) == [only] * 5
    broker.wait_for(ready=0, unacknowledged=1)


@on_brokers("redis")
def test_celerys_own_requeue_still_goes_to_the_back(celery_setup, broker):
    (first,) = send_waiters(1)
    arrivals(celery_setup.worker, 1)
    ask(celery_setup.worker, "pause")
    second = plain.delay()
    ask(celery_setup.worker, "requeue", first)
    broker.wait_for(ready=2, unacknowledged=0)
    assert [each["headers"]["id"] for each in celery_setup.queued()] == [second.id, first]


@on_brokers("redis", "classic")
def test_dropped_bodies_leave_the_memory(celery_setup, broker):
    process = psutil.Process(celery_setup.worker.pid)
    before = process.memory_info().rss
    send_waiters(40, "x" * 1_000_000)
    arrivals(celery_setup.worker, 40)
    wait_until(lambda: process.memory_info().rss - before < 30_000_000, "the bodies to be freed")

"""On a Redis broker, the living give back what a dead worker held, and only that."""

import time
from itertools import takewhile

import pytest

from tests.support import TIMEOUT, journal, wait_until
from tests.support.brokers import on_brokers
from tests.worker.brokers.probe import SETTINGS, arrivals, ask, job, plain, send_waiters, waiter

LEASE = 1
#: Long enough for a worker that was taken for dead to have been recovered.
VERDICT = 2 * LEASE + 2.5

pytestmark = [
    pytest.mark.settings(**SETTINGS, probe_lease=LEASE),
    pytest.mark.worker(concurrency=1),
    pytest.mark.leaves_keys,
]


@pytest.mark.core
@on_brokers("prefixed")
def test_a_killed_workers_messages_return_to_the_front_in_order(celery_setup, broker):
    client, dead = broker.server.client, celery_setup.worker
    running = job.delay("go")
    later = waiter.apply_async(countdown=600)
    ids = send_waiters(10, 2**60 + 1)
    arrivals(dead, 11)
    dead.kill()
    broker.wait_until_nobody_fetches()
    backlog = plain.delay()
    living = celery_setup.start_worker(args=["--queues=elsewhere"])

    (record,) = living.wait_for_record("recovered")

    assert (record.who, record.count) == (dead.hostname(), 12)
    queued = celery_setup.queued("shop:celery")
    assert [each["headers"]["id"] for each in queued] == [running.id, later.id, *ids, backlog.id]
    assert queued[0]["properties"]["delivery_info"]["redelivered"]
    assert not client.keys("*unacked*")


@on_brokers("redis")
def test_a_worker_that_wakes_up_cannot_acknowledge_what_another_has_by_now(celery_setup, broker):
    frozen = celery_setup.worker
    ids = send_waiters(3)
    arrivals(frozen, 3)
    ask(frozen, "pause")
    living = celery_setup.start_worker()
    frozen.freeze()
    assert arrivals(living, 3) == ids

    frozen.thaw()
    ask(frozen, "acknowledge", ids[0])
    ask(frozen, "give_back", ids[1])

    assert broker.counts() == (0, 3)
    assert ask(living, "arrivals") == ids


@pytest.mark.worker(pool="solo")
@pytest.mark.settings(
    broker_transport_options={
        "visibility_timeout": VERDICT - 1,
        "unacked_restore_interval": 0.2,
        "unacked_restore_throttle": 1,
    }
)
@on_brokers("redis")
def test_a_busy_solo_worker_keeps_its_message_past_lease_and_visibility(celery_setup, broker):
    result = job.delay("go")
    journal.wait_started()
    other = celery_setup.start_worker()
    time.sleep(VERDICT)
    assert ask(other, "arrivals") == []
    journal.open("go")
    result.get(TIMEOUT)
    wait_until(lambda: not broker.server.client.keys("unacked*"), "the registry to be empty")


@pytest.mark.worker(count=0)
@on_brokers("redis")
def test_an_outage_makes_nobody_dead_and_loses_no_acknowledgement(celery_setup, broker):
    holder = celery_setup.start_worker(pool="gevent", concurrency=2)
    job.delay("ends in the outage")
    job.delay("go")
    journal.wait_started(count=2)
    broker.proxy.refuse()
    journal.open("ends in the outage")
    time.sleep(2 * LEASE)
    # This one has seen nothing of the outage, and finds the holder overdue.
    other = celery_setup.start_worker(settings={"broker_url": broker.url()})

    broker.proxy.heal()

    broker.wait_for(ready=0, unacknowledged=1)
    time.sleep(VERDICT)
    assert ask(other, "arrivals") == []
    assert holder.alive


@pytest.mark.settings(probe_keeps_bodies=True, probe_gives_back_first=True)
@on_brokers("redis")
def test_what_is_given_back_in_an_outage_reaches_a_server_that_returns_empty(celery_setup, broker):
    send_waiters(3)
    arrivals(celery_setup.worker, 3)
    broker.server.stop()
    wait_until(lambda: "Cannot connect" in celery_setup.worker.logs(), "the worker to notice")
    wait_until(lambda: "could not give messages back" in celery_setup.logs(), "a write to fail")

    broker.server.start()

    broker.wait_for(ready=0, unacknowledged=3)


# Visibility timeouts are first restarted when the machine has been up for a third of one. With the
# usual hour that is overdue, and costs a request whenever the lease thread first finds a message.
@pytest.mark.settings(probe_lease=30, broker_transport_options={"visibility_timeout": 10**9})
@on_brokers("redis")
def test_a_message_costs_two_requests_as_in_plain_celery_and_idling_none(celery_setup, broker):
    def run_a_job():
        job.delay("go").get(TIMEOUT)
        wait_until(lambda: not client.exists("unacked"), "the acknowledgement")

    client = broker.server.client
    journal.open("go")
    run_a_job()  # loads the scripts
    with client.monitor() as monitor:
        run_a_job()
        time.sleep(1)
        client.echo("end")
        seen = list(takewhile(lambda each: each["command"] != "ECHO end", monitor.listen()))

    sent = [each["command"] for each in seen if each["client_type"] != "lua"]
    ours = [each for each in sent if "unacked" in each and not each.startswith(("BRPOP", "EXISTS"))]
    looks = [each for each in ours if each.endswith("@localhost 30000")]
    assert len(ours) - len(looks) == 2, ours
    assert len(looks) <= 1

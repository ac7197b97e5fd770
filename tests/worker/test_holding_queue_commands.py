"""Remote commands, for a job whose message is in a holding queue on RabbitMQ."""

import pytest
from celery import shared_task
from celery.signals import worker_init

from celery_singleton_lock import SingletonTask, hold
from celery_singleton_lock.worker.brokers.rabbitmq import holds
from harness import Proxy
from tests.support import LONG_TTL, TIMEOUT, journal, wait_until
from tests.support.brokers import on_brokers


def seconds_for(_, held, has_holding_queue, is_running):
    """A running job's message moves once the test says so."""
    return 600 if held.is_from_holding_queue or (is_running and not journal.is_open("move")) else 0


@worker_init.connect
def scale_down(sender, **_):
    if __name__ in sender.app.conf.imports:
        holds.HoldTimes.seconds_for = seconds_for


@shared_task(base=SingletonTask, acks_late=True, locks=["printer"])
def job(gate=None):
    journal.work("job", gate=gate)


def wait_until_moved(broker, count=1):
    counts = broker.control.counts
    wait_until(lambda: counts(broker.vhost, "celery.singleton") == (0, count), timeout=10)
    wait_until(lambda: counts(broker.vhost, "celery") == (0, 0))


@on_brokers("classic")
@pytest.mark.worker(concurrency=1)
def test_a_terminate_ends_the_job_and_leaves_its_copy_until_then(celery_setup, broker):
    def terminate(worker, *results):
        ids, where = [each.id for each in results], [worker.hostname()]
        control.terminate(ids, signal="SIGKILL", destination=where, reply=True, timeout=TIMEOUT)

    control, running = celery_setup.app.control, celery_setup.worker
    result = job.delay("never")
    journal.wait_started("job")
    control.cancel_consumer("celery", reply=True, limit=1, timeout=TIMEOUT)
    other = celery_setup.start_worker()
    journal.open("move")
    wait_until_moved(broker)
    waiter = job.delay()
    wait_until_moved(broker, 2)

    terminate(other, result, waiter)  # The waiter shows when this worker has acted on it.
    other.wait_for_log(f"Discarding revoked task: {job.name}[{waiter.id}]")
    wait_until_moved(broker, 1)
    terminate(running, result)

    broker.wait_for(ready=0, unacknowledged=0, timeout=15)
    assert f"Discarding revoked task: {job.name}[{result.id}]" not in other.logs()
    assert (result.state, len(journal.runs("job"))) == ("REVOKED", 1)


@on_brokers("classic")
@pytest.mark.worker(count=0)
def test_a_queue_that_is_added_later_is_copied_on_the_server_that_it_is_read_from(
    celery_setup, broker
):
    """The worker starts with a queue that gets no holding queue, as its name is that of one."""
    with Proxy(broker.control.port) as elsewhere, hold("printer", ttl=LONG_TTL):
        settings = {"broker_write_url": broker.url(elsewhere.port)}
        celery_setup.start_worker(settings=settings, args=["--queues=other.singleton"])
        celery_setup.app.control.add_consumer("celery", reply=True, limit=1, timeout=TIMEOUT)
        elsewhere.refuse()
        result = job.delay()
        wait_until_moved(broker)

    assert result.get(TIMEOUT) is None

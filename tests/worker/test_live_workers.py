"""A job whose worker is alive is left alone, whatever the broker does to its message."""

import contextlib
import time

import pytest
from amqp.exceptions import PreconditionFailed
from celery import shared_task, states

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal, need
from tests.support.brokers import on_brokers
from tests.support.deliveries import stored_state
from tests.support.lines import LONG_TTL, redeliver
from tests.support.rabbitmq import SharedRabbitMQ
from tests.support.stories import values, wait_until_empty, work

pytestmark = [
    pytest.mark.settings(singleton_lock_ttl=LONG_TTL),
    pytest.mark.worker(concurrency=3),
]

#: Stands for the broker's half hour or hour, in seconds.
BROKER_TIMEOUT = 2


@shared_task(base=SingletonTask)
def job(label):
    return work(label, gate=label)


@shared_task
def unrelated():
    return "ran"


def assert_left_alone(celery_setup, broker, results):
    """``results`` are by label."""
    assert unrelated.delay().get(TIMEOUT) == "ran"
    journal.open_all()

    assert values(results.values()) == list(results)
    wait_until_empty(broker)
    assert sorted((run.label, run.error) for run in journal.runs()) == [
        (label, None) for label in sorted(results)
    ]
    assert {stored_state(result) for result in results.values()} == {states.SUCCESS}
    assert celery_setup.records("recovered") == []
    assert all(worker.alive for worker in celery_setup.workers)


@pytest.mark.worker(count=2)
@pytest.mark.settings(broker_transport_options={"visibility_timeout": BROKER_TIMEOUT})
@on_brokers("redis")
def test_a_job_outlasts_the_visibility_timeout(celery_setup, broker):
    results = {"long": job.delay("long")}
    journal.wait_started()
    until = time.monotonic() + 2.5 * BROKER_TIMEOUT
    while time.monotonic() < until:
        redeliver(celery_setup.app, older_than=BROKER_TIMEOUT)
        time.sleep(0.2)

    assert_left_alone(celery_setup, broker, results)


class TestConsumerTimeout:
    @pytest.fixture
    def shared_rabbitmq(self, tmp_path):
        """A server for this test alone, because the timeout holds for all of a server's queues."""
        need("rabbitmq-server")
        with contextlib.closing(SharedRabbitMQ(tmp_path)) as server:
            with server.control() as control:
                control.evaluate(
                    f"application:set_env(rabbit, consumer_timeout, {BROKER_TIMEOUT * 1000}), "
                    "application:set_env(rabbit, channel_tick_interval, 200)"
                )
            yield server

    @on_brokers("quorum")
    def test_a_job_outlasts_it(self, celery_setup, broker):
        results = {"long": job.delay("long")}
        journal.wait_started()

        # Once a younger message has timed out, the job's own would have.
        with celery_setup.app.connection_for_read() as connection:
            queue = connection.SimpleQueue("witness", queue_args={"x-queue-type": "quorum"})
            queue.put("never acknowledged")
            queue.get(timeout=TIMEOUT)
            with pytest.raises(PreconditionFailed, match="timed out"):
                connection.drain_events(timeout=TIMEOUT)

        assert_left_alone(celery_setup, broker, results)


@pytest.mark.worker(pool="solo")
@pytest.mark.settings(broker_heartbeat=2)  # RabbitMQ drops a connection that is silent for 6 s.
@on_brokers("classic")
def test_a_solo_worker_in_a_long_job_is_not_taken_for_dead(celery_setup, broker):
    result = job.delay("long")
    journal.wait_started()
    time.sleep(7)
    journal.open("long")

    assert result.get(TIMEOUT) == "long"
    assert unrelated.delay().get(TIMEOUT) == "ran"
    assert "Connection to broker lost" not in celery_setup.logs()

"""On RabbitMQ, time spent waiting or running never makes a queue's limits drop a message.

The limits are set by policy, which no client can see, unless a test says otherwise.
"""

import contextlib
import signal
import time
from functools import partial

import pytest
from celery import shared_task
from celery.exceptions import Reject
from celery.signals import worker_init
from kombu import Exchange, Queue

from celery_singleton_lock import SingletonTask, hold
from celery_singleton_lock.worker.brokers import publisher
from celery_singleton_lock.worker.brokers.rabbitmq import holds
from celery_singleton_lock.worker.main import budget
from harness import Proxy
from tests.support import LONG_TTL, TIMEOUT, journal, need, wait_until
from tests.support.brokers import on_brokers
from tests.support.rabbitmq import SharedRabbitMQ

pytestmark = pytest.mark.worker(concurrency=2)
MESSAGE_TTL = 2


@worker_init.connect
def scale_down(sender, **_):
    conf = sender.app.conf
    if __name__ in conf.imports:
        holds.FIRST_HOLD = holds.FIRST_HOLD_IF_RUNNING = conf.get("test_first_hold", 0.5)
        publisher.TIMEOUT = conf.get("test_publish_timeout", publisher.TIMEOUT)
        budget.BYTES = budget._LEAST_FOR_BODIES = conf.get("test_budget", budget.BYTES)


@shared_task(base=SingletonTask, locks=["printer"])
def page(number):
    journal.work("page", number=number)
    return number


@shared_task(base=SingletonTask, bind=True, acks_late=True)
def late(self):
    journal.work("late", gate="go")
    return self.request.delivery_info


@shared_task(base=SingletonTask, bind=True, locks=["printer"], rate_limit="1/h")
def route(self):
    return self.request.delivery_info


@shared_task(base=SingletonTask, acks_late=True, locks=["printer"])
def rejects(label, requeue, gate=None):
    journal.work(label, gate=gate)
    raise Reject(requeue=requeue)


@shared_task(acks_late=True)
def ordinary(label="ordinary", requeue=False):
    journal.work(label)
    if requeue:
        raise Reject(requeue=True)
    return label


def printer():
    return hold("printer", ttl=LONG_TTL)


def send_pages(celery_setup, count):
    results = [page.delay(number) for number in range(count)]
    celery_setup.wait_for_record("waiting", count=count)
    return results


def wait_until_moved(broker, count):
    held = broker.control.counts
    wait_until(lambda: held(broker.vhost, "celery.singleton") == (0, count), interval=0.05)
    wait_until(lambda: held(broker.vhost, "celery") == (0, 0), interval=0.05)


def assert_each_ran_once(results):
    numbers = list(range(len(results)))
    assert [result.get(TIMEOUT) for result in results] == numbers
    assert sorted(run.details["number"] for run in journal.runs("page")) == numbers


@on_brokers("classic", "quorum")
@pytest.mark.settings(test_budget=40_000, singleton_lock_ttl=2)  # Most waiters lose their bodies.
@pytest.mark.parametrize("pattern", ["^celery$", "^celery"], ids=["its queue", "all queues"])
def test_waiters_older_than_the_ttl_outlast_a_kill(celery_setup, broker, pattern):
    broker.set_policy(pattern, message_ttl=MESSAGE_TTL * 1000)
    celery_setup.start_worker(args=["--queues=elsewhere"])
    with printer():
        results = send_pages(celery_setup, 12)
        wait_until_moved(broker, 12)
        celery_setup.app.control.add_consumer("celery", reply=True, limit=2, timeout=TIMEOUT)
        time.sleep(MESSAGE_TTL)
        celery_setup.worker.kill()

    assert_each_ran_once(results)


@on_brokers("classic", "quorum")
@pytest.mark.settings(test_first_hold=600)
def test_waiters_past_the_ttl_and_the_length_limit_outlast_the_only_workers_restart(
    celery_setup, broker
):
    with printer():
        results = send_pages(celery_setup, 15)
        broker.set_policy(message_ttl=MESSAGE_TTL * 1000, max_length=3)
        time.sleep(MESSAGE_TTL)
        celery_setup.worker.signal(signal.SIGTERM)
        assert celery_setup.worker.wait() == 0
    celery_setup.start_worker()

    assert_each_ran_once(results)


@on_brokers("classic")
def test_waiters_outlast_a_restart_under_a_length_limit_on_all_queues(celery_setup, broker):
    with printer():
        results = send_pages(celery_setup, 15)
        wait_until_moved(broker, 15)
        broker.set_policy("^celery", max_length=3)
        celery_setup.worker.signal(signal.SIGTERM)
        assert celery_setup.worker.wait() == 0
    celery_setup.start_worker()

    assert_each_ran_once(results)


@on_brokers("classic", "quorum")
@pytest.mark.worker(concurrency=1)
@pytest.mark.settings(worker_prefetch_multiplier=1)
def test_a_worker_whose_only_slot_has_a_moved_job_fetches_nothing(celery_setup, broker):
    def assert_only_the_next_job_fetches(gate):
        result = ordinary.delay()
        time.sleep(1)
        assert broker.control.counts(broker.vhost, "celery") == (1, 0)
        journal.open(gate)
        assert result.get(TIMEOUT) == "ordinary"

    late.delay()
    journal.wait_started("late")
    wait_until(lambda: broker.control.counts(broker.vhost, "celery") == (0, 0))
    assert_only_the_next_job_fetches("go")
    broker.wait_for(ready=0, unacknowledged=0)  # Its copy would pass for the next moved message.

    with printer():
        rejects.delay("waited", requeue=False, gate="later")
        wait_until_moved(broker, 1)
    journal.wait_started("waited")
    time.sleep(0.6)  # A timer corrects the window after half a second.
    celery_setup.worker.catch_up()
    assert_only_the_next_job_fetches("later")
    broker.wait_for(ready=0, unacknowledged=0)


@on_brokers("classic")
def test_a_job_that_ends_in_a_drain_leaves_no_copy(celery_setup, broker, redis_server):
    result = late.delay()
    wait_until_moved(broker, 1)
    celery_setup.worker.signal(signal.SIGTERM)
    with celery_setup.app.connection_for_read() as connection:
        look = partial(connection.default_channel.queue_declare, "celery", passive=True)
        wait_until(lambda: not look().consumer_count, "the worker to stop fetching")
    journal.open("go")

    assert celery_setup.worker.wait() == 0
    assert result.successful()
    broker.wait_for(ready=0, unacknowledged=0)
    # Had the copy gone to another worker, it could stay on the broker for days.
    (marker,) = redis_server.client.keys("*:ran:call:*")
    assert redis_server.client.ttl(marker) > 13 * 24 * 3600


@on_brokers("classic")
@pytest.mark.settings(worker_max_tasks_per_child=1, singleton_lock_ttl=4)
@pytest.mark.leaves_keys  # The child never releases, so its run stays on record as lost.
def test_a_copy_does_not_run_a_job_whose_child_could_not_tell_redis_of_its_end(
    celery_setup, broker, lock_server, lock_proxy
):
    result = late.delay()
    (run,) = journal.wait_started("late")
    wait_until_moved(broker, 1)
    lock_proxy.refuse()
    journal.open("go")
    result.get(TIMEOUT)
    wait_until(lambda: run.pid not in celery_setup.worker.child_pids(), "the child to be replaced")
    lock_proxy.heal()

    broker.wait_for(ready=0, unacknowledged=0)
    assert len(journal.runs("late")) == 1


@on_brokers("classic")
@pytest.mark.worker(count=0)
def test_a_queue_gets_no_holding_queue_where_that_would_do_harm(celery_setup, broker):
    def consumed(**settings):
        worker = celery_setup.start_worker(settings=settings)
        inspect = celery_setup.app.control.inspect([worker.hostname()], timeout=1)
        (queues,) = wait_until(inspect.active_queues, "a reply").values()
        return [queue["name"] for queue in queues], len(worker.records("no_holding_queue"))

    assert consumed(singleton_lock_holding_queues="False") == (["celery"], 0)
    assert consumed(task_default_queue="urgent", task_queue_max_priority=9) == (["urgent"], 0)
    with celery_setup.app.connection_for_write() as connection:
        Queue("own.singleton")(connection.default_channel).queue_declare()
    assert consumed(task_default_queue="own") == (["own"], 1)


@on_brokers("classic")
@pytest.mark.settings(test_first_hold=600, singleton_lock_ttl=2)
def test_a_job_that_started_before_it_expired_outlasts_a_kill(celery_setup, broker):
    result = late.apply_async(expires=3)
    journal.wait_started()
    wait_until_moved(broker, 1)
    celery_setup.worker.kill()
    time.sleep(3)
    journal.open("go")
    celery_setup.start_worker()

    assert result.get(TIMEOUT)["redelivered"]
    assert len(journal.runs("late")) == 2


@on_brokers("classic")
def test_a_moved_message_looks_like_its_original_and_spends_no_token(celery_setup, broker):
    with printer():
        waited = route.delay()
        running = late.delay()
        wait_until_moved(broker, 2)
    journal.open("go")

    assert waited.get(TIMEOUT) == running.get(TIMEOUT)
    broker.wait_for(ready=0, unacknowledged=0)
    assert len(journal.runs("late")) == 1
    assert celery_setup.logs().count("] received") == 2
    assert len(celery_setup.records("waiting")) == 1
    assert not celery_setup.records("copy")


@on_brokers("quorum")
@pytest.mark.settings(test_first_hold=2)  # A delivery that is moved starts its count again.
def test_a_tasks_own_rejections_count_and_reach_the_dead_letter_exchange(celery_setup, broker):
    with celery_setup.app.connection_for_write() as connection:
        Queue("dead")(connection.default_channel).queue_declare()
    broker.set_policy(delivery_limit=7, dead_letter_exchange="", dead_letter_routing_key="dead")

    def wait_for_dead_letters(count):
        broker.wait_for(ready=count, unacknowledged=0, queue="dead")

    ordinary.delay("plain", requeue=True)
    rejects.delay("at once", requeue=True)
    wait_for_dead_letters(2)
    assert len(journal.runs("at once")) == len(journal.runs("plain")) == 8

    with printer():
        rejects.delay("in mid-run", requeue=False, gate="go")
        wait_until_moved(broker, 1)
    journal.open("go")
    wait_for_dead_letters(3)
    rejects.delay("after a copy", requeue=False, gate="later")
    wait_until_moved(broker, 1)
    journal.open("later")
    wait_for_dead_letters(4)
    broker.wait_for(ready=0, unacknowledged=0)  # Its copy would pass for the next moved message.
    with printer():
        rejects.delay("after a wait", requeue=True)
        wait_until_moved(broker, 1)
    wait_for_dead_letters(5)

    broker.wait_for(ready=0, unacknowledged=0)
    labels = ("in mid-run", "after a copy", "after a wait")
    assert [len(journal.runs(label)) for label in labels] == [1, 1, 9]


@shared_task(base=SingletonTask, acks_late=True, locks=["printer"])
def succeeds_at_the_third_try():
    journal.work("try")
    if len(journal.runs("try")) < 3:
        raise Reject(requeue=False)


@on_brokers("classic")
@pytest.mark.settings(task_default_exchange_type="topic", task_default_routing_key="jobs.print")
def test_a_rejected_job_comes_back_through_a_delaying_queue_and_runs(celery_setup, broker):
    back = {"x-message-ttl": 100, "x-dead-letter-exchange": "celery"}
    with celery_setup.app.connection_for_write() as connection:
        delaying = Queue("delaying", Exchange("dead"), "jobs.print", queue_arguments=back)
        delaying(connection.default_channel).declare()
    broker.set_policy(dead_letter_exchange="dead")
    with printer():  # The first rejection is of a moved message, and the second is not.
        succeeds_at_the_third_try.delay()
        wait_until_moved(broker, 1)

    journal.wait_ended("try", 3)
    broker.wait_for(ready=0, unacknowledged=0)
    assert len(journal.runs("try")) == 3


@on_brokers("classic")
@pytest.mark.worker(count=0)
def test_a_worker_that_may_not_declare_a_holding_queue_says_so_and_works(celery_setup, broker):
    broker.control.evaluate(
        'ok = rabbit_auth_backend_internal:set_permissions(<<"guest">>, '
        f'<<"{broker.vhost}">>, <<"^(?!.*singleton$)">>, <<".*">>, <<".*">>, <<"tests">>)'
    )
    worker = celery_setup.start_worker()
    with printer():
        results = send_pages(celery_setup, 3)
        worker.signal(signal.SIGTERM)
        assert worker.wait() == 0
    celery_setup.start_worker()

    assert_each_ran_once(results)
    assert len(worker.records("no_holding_queue")) == len(worker.records("requeued")) == 1


@on_brokers("classic")
@pytest.mark.worker(count=0)
def test_a_copy_goes_to_the_server_that_the_worker_reads_from(celery_setup, broker):
    with Proxy(broker.control.port) as elsewhere, printer():
        celery_setup.start_worker(settings={"broker_write_url": broker.url(elsewhere.port)})
        elsewhere.refuse()
        results = send_pages(celery_setup, 1)
        wait_until_moved(broker, 1)

    assert_each_ran_once(results)


@on_brokers("classic")
def test_the_workers_heartbeat_is_celerys_own(celery_setup, broker):
    timeouts = broker.control.evaluate(
        "[proplists:get_value(timeout, C) || C <- rabbit_networking:connection_info_all("
        f'[vhost, timeout]), proplists:get_value(vhost, C) =:= <<"{broker.vhost}">>] ++ [1000]'
    )
    assert {int(each) for each in timeouts.strip("[]").split(",")} - {0, 1000} == {60}


@on_brokers("classic")
@pytest.mark.settings(include=["tests.support.denied_global_prefetch"], test_first_hold=600)
def test_waiters_take_no_room_where_the_server_denies_a_global_prefetch_count(celery_setup, broker):
    with printer():
        results = send_pages(celery_setup, 30)
        assert ordinary.delay().get(TIMEOUT) == "ordinary"

    assert_each_ran_once(results)


class TestAlarm:
    @pytest.fixture
    def shared_rabbitmq(self, tmp_path):
        """A server for this test alone, because an alarm holds up every publisher."""
        need("rabbitmq-server")
        with contextlib.closing(SharedRabbitMQ(tmp_path)) as server:
            yield server

    @on_brokers("classic")
    @pytest.mark.worker(count=0)
    @pytest.mark.settings(test_publish_timeout=2)
    def test_ordinary_tasks_and_waiters_go_on(self, celery_setup, broker):
        with printer():
            late.delay()
            results = [page.delay(number) for number in range(3)]
            for _ in range(40):
                paced.delay()
            broker.wait_for(ready=44, unacknowledged=0)
            broker.control.evaluate("vm_memory_monitor:set_vm_memory_high_watermark(0.0000001)")
            wait_until(lambda: broker.control.evaluate("rabbit_alarm:get_alarms()") != "[]")
            celery_setup.start_worker()
            celery_setup.wait_for_record("not_published")
            starts = [run.start for run in journal.wait_ended("paced", 40)]
        assert_each_ran_once(results)
        assert max(b - a for a, b in zip(starts, starts[1:], strict=False)) < 2  # noqa: RUF007

        broker.control.evaluate("vm_memory_monitor:set_vm_memory_high_watermark(0.4)")
        wait_until(lambda: broker.control.counts(broker.vhost, "celery") == (0, 0))
        journal.open("go")
        broker.wait_for(ready=0, unacknowledged=0)
        assert_each_ran_once(results)
        assert len(journal.runs("late")) == 1


@shared_task
def paced():
    journal.work("paced", seconds=0.1)

"""RabbitMQ as the broker, with the locks on the Redis result backend."""

import uuid

import pytest
from celery import chord, shared_task

from celery_singleton_lock import Lock, ResultUnavailable, SingletonTask
from harness import Proxy
from tests.support import POOLS, TIMEOUT, journal, max_overlap, wait_until
from tests.support.leaks import library_keys
from tests.support.lines import wait_for_tickets
from tests.support.rabbitmq import shared_rabbitmq  # noqa: F401

pytestmark = [pytest.mark.settings(singleton_lock_ttl=30), pytest.mark.worker(concurrency=2)]


@shared_task(base=SingletonTask)
def job(value="done"):
    journal.work(gate="go")
    return value


@shared_task(base=SingletonTask, acks_late=True)
def acked_late():
    journal.work(gate="go")
    return "done"


@shared_task(base=SingletonTask, on_duplicate="wait", unique_on=[], max_retries=0)
def in_turn(number, gate=None):
    journal.work(number, gate=gate)
    return number


@shared_task(base=SingletonTask, locks=[Lock("catalog", shared=True)])
def read(name):
    journal.work(name, gate="read")


@shared_task(base=SingletonTask, locks=["catalog"])
def write():
    journal.work("writer")


@shared_task
def plain(value=None):
    return value


@pytest.fixture
def broker_proxy(shared_rabbitmq):  # noqa: F811
    with shared_rabbitmq.use() as port, Proxy(port) as proxy:
        yield proxy


@pytest.fixture
def queue_settings():
    return {}


@pytest.fixture
def extra_settings(broker_proxy, queue_settings):
    name = uuid.uuid4().hex  # the server is shared, so each test has queues of its own
    return {
        "broker_url": f"amqp://guest:guest@{broker_proxy.host}:{broker_proxy.port}//",
        "task_default_queue": name,
        "control_exchange": name,
        **queue_settings,
    }


def deliveries(celery_setup):
    return celery_setup.logs().count("] received")


def test_duplicates_join_and_workflows_follow(celery_setup):
    first = job.delay(1)
    assert job.delay(1).id == first.id
    journal.wait_started()
    workflow = chord([job.s(1), job.s(1)], plain.s()).delay()
    celery_setup.wait_for_log("waits for", count=2)
    journal.open("go")

    assert first.get(TIMEOUT) == 1
    assert workflow.get(TIMEOUT) == [1, 1]
    assert len(journal.runs()) == 1


@pytest.mark.worker(count=0)
def test_a_joined_rpc_result_says_at_once_that_it_cannot_be_read(celery_setup, redis_server):
    celery_setup.configure(result_backend="rpc://", singleton_lock_url=redis_server.url)
    celery_setup.start_worker()
    first, second = job.delay(), job.delay()

    with pytest.raises(ResultUnavailable):
        second.get(TIMEOUT)
    journal.open("go")
    assert first.get(TIMEOUT) == "done"


@pytest.mark.parametrize("pool", POOLS)
def test_waiters_run_in_order_on_one_message_each(celery_setup, pool):
    results = [in_turn.delay(0, gate="go")] + [in_turn.delay(number) for number in range(1, 40)]
    if pool != "solo":  # which takes no message while it runs one
        assert plain.delay("past the line").get(TIMEOUT) == "past the line"
    journal.open("go")

    assert [result.get(TIMEOUT) for result in results] == list(range(40))
    assert [run.label for run in journal.runs()] == list(range(40))
    assert journal.max_overlap() == 1
    assert deliveries(celery_setup) <= 42


@pytest.mark.worker(count=2)
def test_readers_overlap_and_a_writer_is_alone_in_its_turn(celery_setup, redis_server):
    results = [read.delay("early 1"), read.delay("early 2")]
    journal.wait_started(count=2)
    results.append(write.delay())
    wait_for_tickets(redis_server.client, 1)
    results.append(read.delay("late"))
    wait_for_tickets(redis_server.client, 2)
    journal.open("read")
    for result in results:
        result.get(TIMEOUT)

    *early, writer, late = journal.runs()
    assert (writer.label, late.label) == ("writer", "late")
    assert max_overlap(early) == 2
    assert max(run.end for run in early) < writer.start < writer.end < late.start
    assert deliveries(celery_setup) == 4


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
@pytest.mark.settings(worker_cancel_long_running_tasks_on_connection_loss=False)
def test_a_job_whose_connection_is_lost_runs_once(celery_setup, broker_proxy, redis_server):
    result = acked_late.delay()
    journal.wait_started()
    broker_proxy.cut()
    celery_setup.wait_for_log(f"[{result.id}] received", count=2)
    assert library_keys(redis_server.client)
    journal.open("go")

    assert result.get(TIMEOUT) == "done"
    celery_setup.wait_for_log("the copy is dropped")
    assert [run.error for run in journal.runs()] == [None]
    assert celery_setup.app.backend.get_task_meta(result.id, cache=False)["result"] == "done"


@pytest.mark.parametrize(
    "queue_settings", [{"task_default_queue_type": "quorum"}], ids=["quorum queue"]
)
@pytest.mark.settings(
    worker_cancel_long_running_tasks_on_connection_loss=False,
    singleton_lock_ttl=600,  # a run that lasts a third of its lease expects a copy anyway
)
def test_a_job_that_ends_before_its_lost_connection_is_back_runs_once(
    celery_setup, broker_proxy, redis_server
):
    result = acked_late.delay()
    journal.wait_started()
    broker_proxy.refuse()
    celery_setup.wait_for_log("Cannot connect to amqp")
    journal.open("go")
    assert result.get(TIMEOUT) == "done"
    wait_until(lambda: not library_keys(redis_server.client), "the release")

    broker_proxy.heal()

    wait_until(
        lambda: "the copy is dropped" in celery_setup.logs() or len(journal.runs()) > 1,
        "the copy to be dropped or run",
    )
    assert len(journal.runs()) == 1


@pytest.mark.settings(
    worker_cancel_long_running_tasks_on_connection_loss=True, singleton_lock_ttl=100
)
def test_a_job_that_is_cancelled_with_its_connection_runs_again(celery_setup, broker_proxy):
    acked_late.delay()
    (cancelled,) = journal.wait_started()
    celery_setup.worker.catch_up()
    broker_proxy.cut()

    _, again = journal.wait_started(count=2)
    assert again.task_id == cancelled.task_id
    assert again.fence > cancelled.fence
    journal.open("go")
    wait_until(lambda: journal.runs()[1].end, "the second run to end")
    assert journal.runs()[1].error is None


def test_waiters_survive_a_lost_connection_and_run_once_in_order(celery_setup, broker_proxy):
    results = [in_turn.delay(0, gate="go")] + [in_turn.delay(number) for number in range(1, 20)]
    celery_setup.wait_for_log("waits for", count=19)
    journal.wait_started()
    broker_proxy.cut()
    celery_setup.wait_for_log(f"[{results[-1].id}] received", count=2)
    journal.open("go")

    assert [result.get(TIMEOUT) for result in results] == list(range(20))
    assert [run.label for run in journal.runs()] == list(range(20))
    assert journal.max_overlap() == 1

"""Errbacks, links, chains and headers do not change which call a job ends on."""

import pytest
from celery import chain, shared_task
from celery.exceptions import TaskRevokedError

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal, wait_until
from tests.support.deliveries import wait_until_settled
from tests.support.lines import in_line
from tests.support.stories import numbers_run, values

pytestmark = pytest.mark.worker(count=0, concurrency=3)
ONE_JOB = {"base": SingletonTask, "unique_on": [], "bind": True}


@shared_task(**ONE_JOB, on_duplicate="latest")
def save(self, number, retries=0, gate=None):
    journal.work(number, gate=gate)
    if self.request.retries < retries:
        raise self.retry(countdown=0.5)
    return number


@shared_task(**ONE_JOB, on_duplicate="restart")
def build(self, number):
    with journal.record(number):
        wait_until(lambda: number > 0, "a newer call to stop this one", timeout=TIMEOUT)
    return number


@shared_task
def note(*_):
    journal.work("noted")


def assert_replaced(*results):
    for result in results:
        with pytest.raises(TaskRevokedError):
            result.get(TIMEOUT)


def test_an_errback_changes_nothing_and_is_not_called_for_a_replaced_call(
    celery_setup, redis_server
):
    def call(task, *args):
        return task.apply_async(args, link_error=note.s())

    *older, newest = [call(save, number) for number in range(11, 16)]
    celery_setup.start_worker()
    assert newest.get(TIMEOUT) == 15
    assert_replaced(*older)

    retrying = celery_setup.app.send_task(save.name, [20, 1, "go"], link_error=note.s())
    journal.wait_started(20)
    newer = in_line(celery_setup, call(save, 21))
    journal.open("go")
    assert newer.get(TIMEOUT) == 21

    stopped = call(build, 0)
    journal.wait_started(0)
    assert call(build, 1).get(TIMEOUT) == 1

    assert_replaced(retrying, stopped)
    wait_until_settled(redis_server)
    assert numbers_run() == [15, 20, 21, 0, 1]
    assert journal.runs("noted") == []


DRESSES = {
    "link": lambda call: call.apply_async(link=note.s()),
    "chain": lambda call: chain(call, note.s()).delay().parent,
    "header": lambda call: call.apply_async(headers={"user": call.args[0]}),
}


@pytest.mark.parametrize("dress", DRESSES.values(), ids=DRESSES)
def test_calls_that_all_run_do_so_in_order_even_past_a_retry(celery_setup, redis_server, dress):
    # The first is on a queue that is read last, and the second retries.
    results = [dress(save.s(0).set(queue="slow")), dress(save.s(1, retries=1))]
    results += [dress(save.s(number)) for number in range(2, 6)]
    results.append(save.delay(6))
    celery_setup.start_worker()
    for result in results[1:]:
        in_line(celery_setup, result)
    celery_setup.app.control.add_consumer("slow")

    assert values(results) == list(range(7))
    wait_until_settled(redis_server)
    assert numbers_run() == [0, 1, 1, 2, 3, 4, 5, 6]

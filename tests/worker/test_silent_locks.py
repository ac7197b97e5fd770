"""While the locks' Redis is silent, a worker's ordinary tasks do not wait for it."""

import itertools

import pytest
from celery import shared_task, signals

from celery_singleton_lock import SingletonTask, hold
from celery_singleton_lock.worker.main import line
from harness import Proxy
from tests.support import TIMEOUT, journal, wait_until
from tests.support.leaks import library_keys
from tests.support.lines import in_line
from tests.support.stories import numbers_run, values, work

pytestmark = pytest.mark.worker(count=0, concurrency=1)

#: One timeout outlasts the test's patience, so the worker may sit out none, on its loop or in
#: its only pool slot.
NEVER_TIMES_OUT = dict.fromkeys(["socket_timeout", "socket_connect_timeout"], 3 * TIMEOUT)


@shared_task(base=SingletonTask, on_duplicate="allow", locks=["printer"])
def print_page(name):
    return work(name)


@shared_task(base=SingletonTask)
def needs_no_line(number):
    return work(number)


@shared_task(base=SingletonTask)
def watched(number):
    return number


@signals.task_prerun.connect
def note_that_it_has_a_slot(task, **_):
    if task.name == f"{__name__}.watched":
        journal.work("in the pool")


@shared_task
def ordinary():
    return "ran"


@pytest.fixture
def link(celery_setup, lock_server):
    """Between a worker and the locks. The caller reaches them directly."""
    with Proxy(lock_server.port) as proxy:
        settings = {"singleton_lock_url": proxy.url, "singleton_lock_options": NEVER_TIMES_OUT}
        celery_setup.start_worker(settings=settings)
        yield proxy


def assert_ordinary_tasks_run():
    assert values([ordinary.delay() for _ in range(3)]) == ["ran"] * 3


@pytest.mark.core
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_singletons_wait_in_order_and_leave_the_loop_and_the_pool_to_others(
    celery_setup, lock_server, link
):
    assert needs_no_line.delay("before").get(TIMEOUT) == "before"
    assert_ordinary_tasks_run()  # So that job has left the only slot, and needs Redis no more.
    with hold("printer"):
        pages = [in_line(celery_setup, print_page.delay("early"))]
        link.blackhole()
        pages.append(in_line(celery_setup, print_page.delay("late")))
        assert_ordinary_tasks_run()

    jobs = [in_line(celery_setup, needs_no_line.delay(number)) for number in range(10)]
    celery_setup.app.control.revoke("some id", reply=True, limit=1, timeout=TIMEOUT)
    assert_ordinary_tasks_run()
    assert [run.label for run in journal.runs()] == ["before"]

    link.heal()
    jobs += [needs_no_line.delay(number) for number in range(10, 12)]
    journal.wait_started(0)  # By now the others have their permits, and wait only for the slot.
    jobs += [needs_no_line.delay(number) for number in range(12, 15)]
    assert values(pages) == ["early", "late"]
    assert values(jobs) == numbers_run() == list(range(15))
    assert lock_server.client.zrange("{singleton}:1:revoked", 0, -1) == ["some id"]


def test_the_loop_does_not_wait_for_a_new_subscription(lock_server, link):
    def subscriptions():
        return lock_server.client.pubsub_channels("*:wake:*")

    def connections():
        return lock_server.client.info("stats")["total_connections_received"]

    wait_until(subscriptions)
    before = connections()
    link.blackhole()
    link.cut()
    wait_until(lambda: connections() > before, "the worker to connect again")
    assert_ordinary_tasks_run()

    link.heal()
    wait_until(subscriptions)


@pytest.mark.settings(broker_transport_options={"ack_emulation": False})
def test_a_worker_that_holds_no_messages_keeps_singletons_out_of_its_pool(
    celery_setup, lock_server
):
    with Proxy(lock_server.port) as link:
        celery_setup.start_worker(settings={"singleton_lock_url": link.url})
        link.blackhole()
        first = in_line(celery_setup, watched.delay(0))  # It has sat out a timeout.
        second = in_line(celery_setup, watched.delay(1))
        assert_ordinary_tasks_run()
        assert {run.task_id for run in journal.runs("in the pool")} == {first.id}

        link.heal()
        assert values([first, second]) == [0, 1]
        wait_until(lambda: not library_keys(lock_server.client), "the releases to pass the link")


@signals.worker_init.connect
def leave_no_time_for_slices(sender, **_):
    if sender.app.conf.get("test_no_slices"):
        line._SLICE = 0.0


@pytest.mark.leaves_keys
@pytest.mark.settings(test_no_slices=True)  # As on a worker that arrivals keep busy.
def test_arrivals_cannot_outpace_the_jobs_that_an_outage_held_up(celery_setup, lock_server, link):
    link.blackhole()
    jobs = [in_line(celery_setup, print_page.delay("first"))]
    jobs += [in_line(celery_setup, needs_no_line.delay(number)) for number in range(3)]
    link.heal()

    numbers = itertools.count(3)

    def have_run():
        needs_no_line.delay(next(numbers))
        return all(job.ready() for job in jobs)

    wait_until(have_run, interval=0.1)
    assert values(jobs) == ["first", 0, 1, 2]

"""Whatever happens to a waiter, the line moves on, and no job is lost or runs twice."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import shared_task
from celery.exceptions import TaskRevokedError

from celery_singleton_lock import Lock, SingletonTask, hold
from harness import Proxy
from tests.support import TIMEOUT, TTL, journal, wait_until
from tests.support.leaks import undelivered
from tests.support.lines import LONG_TTL, in_line, redeliver, tickets, wait_for_tickets

pytestmark = pytest.mark.settings(singleton_lock_ttl=LONG_TTL)

#: A pool of each kind of consumer loop: with an event loop, and with greenlets.
both_loops = pytest.mark.parametrize("pool", ["prefork", "gevent"])


@shared_task(base=SingletonTask, on_duplicate="allow", locks=["printer"], max_retries=0)
def print_page(name):
    journal.work(name)
    return name


@shared_task(base=SingletonTask, on_duplicate="allow", locks=["desk:{name}", "printer"])
def print_at_desk(name):
    journal.work(name)
    return name


@shared_task(base=SingletonTask, locks=["table:{target}", Lock("table:{source}", shared=True)])
def copy(source, target):
    journal.work(target)
    return target


def labels():
    return [run.label for run in journal.runs()]


def get(results):
    return [result.get(TIMEOUT) for result in results]


def drain(redis_server):
    wait_until(lambda: not undelivered(redis_server.client), "the broker to drain")


def test_a_lost_wake_up_only_costs_time(celery_setup, lock_server):
    with hold("printer"):
        results = [in_line(celery_setup, print_page.delay(n)) for n in range(2)]
        lock_server.client.execute_command("ACL", "SETUSER", "default", "resetchannels")

    assert get(results) == labels() == [0, 1]
    celery_setup.wait_for_log("Redis bars the channels")


def test_crossing_lock_orders_do_not_deadlock_where_wake_ups_are_barred(celery_setup, lock_server):
    lock_server.client.execute_command("ACL", "SETUSER", "default", "resetchannels")
    with hold("table:b"):
        with hold("table:a"):
            older = in_line(celery_setup, copy.delay("b", "a"))
            younger = in_line(celery_setup, copy.delay("a", "b"))
        # The older is given a, and lines up for b behind the younger, which then wants a.
        wait_until(lambda: tickets(lock_server.client, "table:b") == 2, "both to wait for b")

    assert get([older, younger]) == ["a", "b"]
    assert journal.max_overlap() == 1


def test_a_worker_listens_again_after_its_connections_to_the_locks_break(
    celery_setup, lock_server, lock_proxy
):
    def listeners():
        return {client["id"] for client in lock_server.client.client_list("pubsub")}

    with hold("printer"):
        results = [in_line(celery_setup, print_page.delay(n)) for n in range(3)]
        before = wait_until(listeners)
        lock_proxy.cut()

    assert get(results) == labels() == [0, 1, 2]
    wait_until(lambda: listeners() - before, "a new subscription")


@pytest.mark.settings(singleton_lock_ttl=TTL)
def test_waiters_keep_their_order_when_redis_restarts_empty(celery_setup, lock_server):
    with hold("printer", ttl=LONG_TTL):
        results = [in_line(celery_setup, print_page.delay(n)) for n in range(6)]
        lock_server.restart()
        wait_for_tickets(lock_server.client, 6)

    assert get(results) == labels() == list(range(6))


@pytest.mark.settings(singleton_lock_ttl=TTL)
@pytest.mark.worker(count=0, concurrency=2)
def test_a_killed_workers_tickets_stop_blocking_the_line_within_a_lease(celery_setup, redis_server):
    doomed = celery_setup.start_worker(args=["-Q", "doomed"], wait=False)
    celery_setup.start_worker()
    doomed.wait_ready()
    with hold("printer", ttl=LONG_TTL):
        for n in range(20):
            print_page.apply_async((n,), queue="doomed")
        print_at_desk.apply_async(("mine",), queue="doomed")
        wait_for_tickets(redis_server.client, 21)
        behind = [in_line(celery_setup, task.delay("mine")) for task in (print_page, print_at_desk)]
        doomed.kill()
        killed_at = time.monotonic()

    assert get(behind) == labels() == ["mine", "mine"]
    assert journal.runs()[0].start - killed_at < 3 * TTL  # one lease for all, not one for each

    redeliver(celery_setup.app)
    celery_setup.app.control.add_consumer("doomed")
    journal.wait_ended(count=23)
    assert sorted(labels(), key=str) == sorted([*range(20), *["mine"] * 3], key=str)


@both_loops
def test_a_worker_that_shuts_down_leaves_the_line_and_gives_its_waiters_back(
    celery_setup, redis_server
):
    with hold("printer"):
        results = [in_line(celery_setup, print_page.delay(n)) for n in range(5)]
        celery_setup.worker.signal(signal.SIGTERM)
        assert celery_setup.worker.wait() == 0
        assert tickets(redis_server.client) == 0
        assert len(celery_setup.queued()) == 5
    celery_setup.start_worker()

    assert get(results) == sorted(labels()) == list(range(5))


@pytest.mark.settings(broker_transport_options={"visibility_timeout": 2})
@both_loops
def test_waiting_past_the_visibility_timeout_keeps_the_order_and_runs_nothing_twice(
    celery_setup, redis_server
):
    def timeout_has_passed():
        redeliver(celery_setup.app, older_than=2)
        return time.monotonic() > started + 4

    def wait_behind_them():
        with hold("printer", wait=LONG_TTL):
            journal.work("never left the line")

    with ThreadPoolExecutor() as threads, hold("printer"):
        results = [in_line(celery_setup, print_page.delay(n)) for n in range(3)]
        threads.submit(wait_behind_them)
        started = time.monotonic()
        wait_until(timeout_has_passed, interval=0.2)
        wait_for_tickets(redis_server.client, 4)

    get(results)
    drain(redis_server)
    assert labels() == [0, 1, 2, "never left the line"]
    assert celery_setup.logs().count("] received") == 3
    assert {run.retries for run in journal.runs()} == {0}


@pytest.mark.worker(count=2, concurrency=2)
def test_a_waiter_that_is_delivered_again_runs_once(celery_setup, redis_server):
    with hold("printer"):
        results = [in_line(celery_setup, print_page.delay(n)) for n in range(6)]
        redeliver(celery_setup.app)
        for result in results:
            celery_setup.wait_for_log(f"[{result.id}] received", count=2)

    get(results)
    celery_setup.wait_for_log("the copy is dropped", count=6)
    assert sorted(labels()) == list(range(6))
    assert {result.state for result in results} == {"SUCCESS"}


@both_loops
def test_a_revoked_or_expired_waiter_leaves_the_line_while_the_lock_is_still_taken(
    celery_setup, redis_server
):
    with hold("printer"):
        revoked = in_line(celery_setup, print_at_desk.delay("revoked"))
        expired = in_line(celery_setup, print_page.apply_async(("expired",), expires=1.5))
        behind = in_line(celery_setup, print_page.delay("behind"))
        revoked.revoke()

        wait_for_tickets(redis_server.client, 1)
        for result in (revoked, expired):
            with pytest.raises(TaskRevokedError):
                result.get(TIMEOUT)
        with hold("desk:revoked", wait=0):
            pass

    assert get([behind]) == labels() == ["behind"]


def test_a_waiter_that_is_revoked_just_before_its_turn_passes_the_lock_on(celery_setup):
    with hold("printer"):
        revoked, behind = (in_line(celery_setup, print_page.delay(name)) for name in "ab")
        celery_setup.app.control.revoke(revoked.id, reply=True, limit=1, timeout=TIMEOUT)

    assert get([behind]) == labels() == ["b"]
    assert revoked.state == "REVOKED"


@pytest.mark.worker(count=0, concurrency=2)
@both_loops
def test_waiters_run_once_and_in_order_after_the_connection_to_the_broker_was_lost(
    celery_setup, redis_server, lock_server
):
    with Proxy(redis_server.port) as broker:
        worker = celery_setup.start_worker(settings={"broker_url": broker.url})
        with hold("printer"):
            results = [in_line(celery_setup, print_page.delay(n)) for n in range(5)]
            broker.refuse()
            worker.wait_for_log("Connection to broker lost")
            wait_for_tickets(lock_server.client, 0)
            broker.heal()
            wait_until(lambda: tickets(lock_server.client) >= 5, "the waiters to line up again")

        get(results)
        redeliver(celery_setup.app)  # what the lost connection left unacknowledged
        drain(redis_server)
        assert print_page.delay("last").get(TIMEOUT) == "last"
        drain(redis_server)
    assert labels() == [*range(5), "last"]


def test_a_line_that_is_lost_under_a_holder_forms_again(celery_setup, redis_server):
    with hold("printer"):
        waiter = in_line(celery_setup, print_page.delay("waiter"))
        redis_server.client.delete("{singleton}:1:line:lock:printer")

        wait_for_tickets(redis_server.client, 1)

    assert waiter.get(TIMEOUT) == "waiter"

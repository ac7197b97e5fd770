"""One renewer keeps alive the tickets of a process's blocked threads and coroutines."""

import asyncio
import itertools
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_singleton_lock import hold
from celery_singleton_lock.config import locks
from celery_singleton_lock.locking import holding, shared_renewer
from celery_singleton_lock.locking.lease import Owner
from celery_singleton_lock.locking.lock_request import LockRequest
from celery_singleton_lock.runtime import threads
from celery_singleton_lock.store import Holder, Store, random_name, store_of
from tests.locking.test_interrupted_anywhere import interrupt
from tests.support import TIMEOUT, long_lease, wait_until
from tests.support.lines import tickets, wait_for_tickets
from tests.support.programs import run_caller

pytestmark = long_lease


def take(name):
    with hold(name, wait=TIMEOUT):
        return "taken"


def test_a_blocked_threads_ticket_is_renewed_and_it_lines_up_again_if_that_is_gone(
    app, redis_server, monkeypatch
):
    client, renewals, renew = redis_server.client, [], Store.renew_tickets
    monkeypatch.setattr(Store, "renew_tickets", lambda *a: renewals.append(1) or renew(*a))

    with ThreadPoolExecutor() as pool:
        with hold("a"):
            waiting = pool.submit(take, "a")
            wait_for_tickets(client, 1)
            wait_until(lambda: renewals, "a renewal")
            client.delete(*client.keys("*:line:*"))
            wait_for_tickets(client, 1)

        assert waiting.result() == "taken"


@pytest.mark.parametrize("is_waiting", [False, True])
def test_the_renewers_thread_ends_with_a_worker_unless_one_waits(app, redis_server, is_waiting):
    before = set(threading.enumerate())

    def waiter_threads():
        new = set(threading.enumerate()) - before
        return [each for each in new if each.name == "singleton-waiters"]

    async def visit():
        async with hold("a", wait=TIMEOUT):
            pass

    async def main():
        async with hold("a"):
            visitor = asyncio.create_task(visit())
            await asyncio.to_thread(wait_until, lambda: tickets(redis_server.client))
            if is_waiting:
                await asyncio.to_thread(threads.end_idle_threads)
        await visitor

    asyncio.run(main())
    wait_until(lambda: len(waiter_threads()) <= 1, "a second thread to find the first serving")
    [thread] = waiter_threads()
    if not is_waiting:
        threads.end_idle_threads()
        thread.join(2)  # By itself it would stay for 5 s.
    assert thread.is_alive() == is_waiting


def subscriptions(client):
    return len(client.pubsub_channels("*:wake:*"))


def is_any_waiting(app):
    renewer = shared_renewer._renewers().get(store_of(app))
    return bool(renewer and renewer.waiting)


@pytest.fixture
def only_wakeups(app, redis_server, monkeypatch):
    """No renewal comes to make up for a wake-up that was missed."""
    monkeypatch.setattr(shared_renewer.TicketRenewer, "is_due", lambda _: False)
    threads.end_idle_threads()  # An earlier test's subscription may still be open.
    wait_until(lambda: not subscriptions(redis_server.client))


def test_fifty_threads_and_a_coroutine_share_one_subscription(only_wakeups, redis_server):
    async def visit():
        async with hold("a", wait=TIMEOUT):
            return "taken"

    client = redis_server.client
    with ThreadPoolExecutor(51) as pool:
        with hold("a"):
            waiting = [pool.submit(take, "a") for _ in range(50)]
            waiting.append(pool.submit(asyncio.run, visit()))
            wait_for_tickets(client, 51)
            assert wait_until(lambda: subscriptions(client)) == 1

        assert [each.result(5) for each in waiting] == ["taken"] * 51


def test_a_turn_that_comes_before_the_subscription_is_not_missed(
    only_wakeups, redis_server, monkeypatch
):
    released, wakeups = threading.Event(), Store.wakeups
    monkeypatch.setattr(Store, "wakeups", lambda *a: released.wait(TIMEOUT) and wakeups(*a))

    with ThreadPoolExecutor() as pool:
        with hold("a"):
            waiting = pool.submit(take, "a")
            wait_for_tickets(redis_server.client, 1)
        wait_until(lambda: not tickets(redis_server.client), "its permit to be reserved")
        released.set()

        assert waiting.result(5) == "taken"


def test_a_waiter_that_joins_as_the_thread_ends_is_served(only_wakeups, redis_server, monkeypatch):
    is_ending, has_joined, close = threading.Event(), threading.Event(), Store.close

    def close_slowly(store):
        is_ending.set()
        has_joined.wait(TIMEOUT)
        close(store)

    monkeypatch.setattr(Store, "close", close_slowly)
    monkeypatch.setattr(shared_renewer, "_END_AFTER_IDLE", 0)
    with ThreadPoolExecutor() as pool:
        with hold("a"):
            first = pool.submit(take, "a")
            wait_until(lambda: subscriptions(redis_server.client))
        assert first.result() == "taken"
        assert is_ending.wait(TIMEOUT)
        with hold("a"):
            waiting = pool.submit(take, "a")
            wait_for_tickets(redis_server.client, 1)
            has_joined.set()

        assert waiting.result(5) == "taken"


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_process_waits_with_a_renewer_of_its_own(only_wakeups, redis_server):
    client = redis_server.client
    child = multiprocessing.get_context("fork").Process(target=take, args=["b"], daemon=True)
    with ThreadPoolExecutor() as pool:
        with hold("a"), ThreadPoolExecutor(1) as other:
            other.submit((rival := hold("b")).__enter__).result()
            waiting = pool.submit(take, "a")
            wait_until(lambda: subscriptions(client) == 1)
            child.start()
            wait_until(lambda: subscriptions(client) == tickets(client) == 2, timeout=5)
            other.submit(rival.__exit__).result()
            child.join(5)

        assert (child.exitcode, waiting.result(5)) == (0, "taken")


def test_a_soft_time_limit_at_any_line_of_a_wait_harms_no_other_waiter(app, redis_server):
    def wait_in_vain():
        request = LockRequest(store, Holder(random_name(), specs, 30), owner, TIMEOUT, None, [])
        answers = iter([None])
        # Only the lines that touch the shared renewer count, and not those that talk to Redis.
        request.ask = lambda join: join() and next(answers, "granted")
        request.pause, request.withdraw = lambda: 0, lambda: None
        holding._wait_for(request)

    store, specs, owner = store_of(app), locks.named(["b"]), Owner.here()
    with ThreadPoolExecutor() as pool:
        with hold("a"):
            for at in itertools.count():
                fired, came_through = interrupt(wait_in_vain, at)
                assert fired == came_through, at
                assert not is_any_waiting(app), at
                if not fired:
                    break
            waiting = pool.submit(take, "a")
            wait_for_tickets(redis_server.client, 1)

        assert at > 50
        assert waiting.result(5) == "taken"


@pytest.mark.parametrize("has_turn", [True, False], ids=["its turn comes", "its wait is over"])
def test_a_waiter_that_never_leaves_is_dropped_after_a_lease(app, redis_server, has_turn):
    """A signal's exception can come just as a thread begins to withdraw its request."""
    holder = Holder(random_name(), locks.named(["a"]), 0.5)
    request = LockRequest(store_of(app), holder, Owner.here(), TIMEOUT, None, [])
    woken = threading.Event()

    with hold("a"):
        waiter = shared_renewer.WaitingRequest(request, woken.set)
        assert not waiter.ask()
        assert woken.wait(TIMEOUT)  # The new subscription does that.
        assert not waiter.ask()
        if not has_turn:
            request._deadline = 0
            wait_until(lambda: not is_any_waiting(app), timeout=5)

    with hold("a", wait=5):
        pass


@pytest.mark.worker(count=0)
@pytest.mark.parametrize("patches", ["gevent", "gevent without threads", "eventlet"])
def test_greenlets_share_one_subscription(celery_setup, patches):
    report = run_caller(celery_setup, "tests.locking.waiting_greenlets", patches)

    assert report == {"subscriptions": 1, "order": list(range(20))}


@pytest.mark.worker(count=0)
def test_a_coroutine_is_refused_if_its_loop_would_stop_gevent(celery_setup):
    assert "select" in run_caller(celery_setup, "tests.locking.unpatched_select")


@pytest.mark.worker(count=0)
@pytest.mark.parametrize("patches", ["gevent", "gevent without threads", "eventlet"])
def test_real_threads_take_turns_with_greenlets(celery_setup, patches):
    order = run_caller(celery_setup, "tests.locking.real_threads", patches)

    coroutines = [] if patches == "eventlet" else ["coroutine", "main coroutine"]
    assert order == ["first", "impatient gave up", "thread", "greenlet", "other", *coroutines]

"""How ``hold()`` keeps its ticket alive, in a blocked thread and in a coroutine."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_singleton_lock import hold
from celery_singleton_lock.runtime import threads
from celery_singleton_lock.store import Store
from tests.support import TIMEOUT, long_lease, wait_until
from tests.support.lines import tickets, wait_for_tickets

pytestmark = long_lease


def take(name):
    with hold(name, wait=TIMEOUT):
        return "taken"


def test_a_blocked_thread_renews_its_ticket_and_lines_up_again_if_that_is_gone(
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
def test_the_coroutines_thread_ends_with_a_worker_unless_one_waits(app, redis_server, is_waiting):
    before = set(threading.enumerate())

    def waiter_threads():
        new = set(threading.enumerate()) - before
        return [each for each in new if each.name == "singleton-coroutine-tickets"]

    async def visit():
        async with hold("a", wait=TIMEOUT):
            pass

    async def main():
        async with hold("a"):
            visitor = asyncio.create_task(visit())
            await asyncio.to_thread(wait_until, lambda: tickets(redis_server.client))
            if is_waiting:
                await asyncio.to_thread(threads.wind_down)
        await visitor

    asyncio.run(main())
    [thread] = waiter_threads()
    if not is_waiting:
        threads.wind_down()
        thread.join(2)  # By itself it would stay for 5 s.
    assert thread.is_alive() == is_waiting

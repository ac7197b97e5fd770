"""``async with hold()``: each asyncio task is a holder, and the event loop is never blocked."""

import asyncio
import contextlib
import gc
import itertools
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import shared_task

from celery_singleton_lock import Lock, LockLost, LockUnavailable, SingletonTask, hold
from celery_singleton_lock.locking import executor, heartbeat
from celery_singleton_lock.store import Store
from celery_singleton_lock.store.pool import Pool
from harness import SentinelGroup
from harness.ports import HOST, reserve_port
from tests.support import TIMEOUT, long_lease, wait_until
from tests.support.apps import make_app
from tests.support.epochs import write_old_epoch
from tests.support.leaks import library_keys
from tests.support.lines import tickets

pytestmark = long_lease


class Room:
    """Counts who is inside at once."""

    def __init__(self):
        self.inside, self.most, self.visitors = 0, 0, []
        self.on_entry = lambda who: None

    async def visit(self, who, *locks, stay=0.0, **options):
        async with hold(*locks, wait=3 * TIMEOUT, **options):
            self.inside += 1
            self.most = max(self.most, self.inside)
            self.visitors.append(who)
            self.on_entry(who)
            try:
                await asyncio.sleep(stay)
            finally:
                self.inside -= 1


async def is_free(*locks):
    try:
        async with hold(*locks, wait=0):
            return True
    except LockUnavailable:
        return False


async def until(condition):
    await asyncio.to_thread(wait_until, condition, timeout=TIMEOUT)


async def line_up(client, visit):
    before = tickets(client)
    waiter = asyncio.create_task(visit)
    await until(lambda: tickets(client) > before)
    return waiter


def assert_nothing_is_held(client):
    wait_until(lambda: not library_keys(client) and not heartbeat.leases(), timeout=5)


@pytest.fixture
def asks(monkeypatch):
    """The token of each request for locks."""
    tokens, acquire = [], Store.acquire

    def noted(store, holder, **how):
        tokens.append(holder.token)
        return acquire(store, holder, **how)

    monkeypatch.setattr(Store, "acquire", noted)
    return tokens


@pytest.mark.core
def test_coroutines_and_threads_share_one_line(app, redis_server):
    room = Room()

    def in_a_thread():
        with hold("a", wait=TIMEOUT):
            room.visitors.append("thread")

    async def main():
        async with hold("a"):
            visits = room.visit(1, "a"), asyncio.to_thread(in_a_thread), room.visit(2, "a")
            waiters = [await line_up(redis_server.client, visit) for visit in visits]
            assert not room.visitors
        await asyncio.gather(*waiters)

    asyncio.run(main())
    assert room.visitors == [1, "thread", 2]


@pytest.mark.core
def test_a_task_enters_its_lock_again_and_one_that_it_starts_does_not(app):
    async def plainly():
        with hold("a", wait=TIMEOUT):
            pass

    async def main():
        async with hold("a") as outer:
            async with hold("a", wait=0) as inner:
                assert inner.fence == outer.fence
            await plainly()
            assert not await asyncio.create_task(is_free("a"))
            with pytest.raises(LockUnavailable, match="async with"):
                await asyncio.create_task(plainly())
        assert not outer.held
        with hold("a"):
            assert await is_free("a")
            assert not await asyncio.create_task(is_free("a"))

    asyncio.run(main())


def test_one_hold_object_can_serve_several_coroutines(app):
    readers = hold(Lock("catalog", shared=True))

    async def read(entered, leave):
        async with readers as lease:
            entered.set()
            await leave.wait()
            return lease.held

    async def main():
        first_is_in, second_is_in, first_is_out = (asyncio.Event() for _ in range(3))
        first = asyncio.create_task(read(first_is_in, second_is_in))
        first.add_done_callback(lambda _: first_is_out.set())
        await first_is_in.wait()
        return await read(second_is_in, first_is_out)

    assert asyncio.run(main())


@shared_task(base=SingletonTask, locks=["account:{account}", Lock("api", limit=3)])
def fan_out(account):
    async def most_inside(lock):
        room = Room()
        await asyncio.gather(*(room.visit(n, lock, stay=0.02) for n in range(4)))
        return room.most

    async def enters_twice():
        async with hold(f"account:{account}", wait=0):
            return await is_free(f"account:{account}")

    locks = f"account:{account}", Lock("api", limit=3)
    return [asyncio.run(enters_twice()), *(asyncio.run(most_inside(lock)) for lock in locks)]


def test_the_coroutines_of_a_body_have_its_locks_and_take_turns_at_them(celery_setup):
    assert fan_out.delay(7).get(TIMEOUT) == [True, 1, 1]


@pytest.mark.core
@pytest.mark.parametrize("again", [False, True], ids=["once", "at every await"])
def test_a_cancellation_at_any_await_leaves_nothing_held(app, redis_server, again):
    class Cancelled:
        """Awaits a visit, which is cancelled as it reaches its await of that number."""

        def __init__(self, at):
            self.at, self.reached = at, 0

        def __await__(self):
            steps, error = Room().visit(0, "a", "b").__await__(), None
            for number in itertools.count():
                try:
                    future = steps.throw(error) if error else next(steps)
                except StopIteration:
                    return
                self.reached = number
                if number == self.at or (again and number > self.at):
                    time.sleep(0.02)  # The request is under way, or is answered and not yet read.
                    asyncio.current_task().cancel()
                try:
                    error = yield future
                except asyncio.CancelledError as cancelled:
                    error = cancelled

    async def visit(steps):
        await steps

    async def is_cancelled(at):
        async with hold("b"):
            visitor = asyncio.create_task(visit(steps := Cancelled(at)))
            # A wake-up that came before the first answer would let it skip the await of its turn.
            await until(lambda: visitor.done() or steps.reached)
        await asyncio.wait([visitor])
        return visitor.cancelled()

    for at in itertools.count():
        cancelled = asyncio.run(is_cancelled(at))
        assert_nothing_is_held(redis_server.client)
        if not cancelled:
            break
    assert at >= 5


def test_a_grant_that_comes_after_the_cancellation_is_released(app, redis_server, monkeypatch):
    asked, go, answered = (threading.Event() for _ in range(3))
    acquire = Store.acquire

    def slow(*args, **how):
        asked.set()
        go.wait(TIMEOUT)
        verdict = acquire(*args, **how)
        answered.set()
        return verdict

    async def main():
        asyncio.create_task(is_free("a"))  # noqa: RUF006 - asyncio.run cancels it
        await until(asked.is_set)

    monkeypatch.setattr(Store, "acquire", slow)
    asyncio.run(main())
    go.set()

    assert answered.wait(TIMEOUT)
    assert_nothing_is_held(redis_server.client)


@pytest.mark.leaves_keys  # The lock remembers its last start.
def test_coroutines_keep_to_a_rate_without_polling(app, asks):
    async def start():
        async with hold(Lock("api", rate="50/s"), wait=TIMEOUT) as lease:
            return lease.fence / 1e6

    async def main():
        return await asyncio.gather(*(start() for _ in range(50)))

    starts = asyncio.run(main())
    assert max(starts) - min(starts) >= 48 / 50
    assert len(asks) < 8 * 50


def test_a_loop_that_stops_holds_up_nobody(app, redis_server, monkeypatch):
    room, loop = Room(), asyncio.new_event_loop()
    steps, submit = [], executor.submit

    def noted(step):
        steps.append(future := submit(step))
        return future

    monkeypatch.setattr(executor, "submit", noted)
    with ThreadPoolExecutor() as threads:
        rival = hold("a")
        threads.submit(rival.__enter__).result()
        waiter = loop.run_until_complete(line_up(redis_server.client, room.visit("late", "a")))
        for step in steps:  # A request that is still on its way could be granted the lock.
            assert step.result(TIMEOUT) is None
        rival.__exit__()

    with hold("a", wait=TIMEOUT):
        room.visitors.append("first")
    loop.run_until_complete(waiter)
    loop.close()
    assert room.visitors == ["first", "late"]


def test_a_holder_that_is_collected_with_its_loop_lets_go(app, redis_server):
    room, loop = Room(), asyncio.new_event_loop()
    loop.create_task(room.visit(0, "a", stay=3600))
    loop.run_until_complete(until(lambda: room.inside))
    loop.close()
    gc.collect()

    assert_nothing_is_held(redis_server.client)


@pytest.mark.parametrize("trouble", ["no wake-ups", "flush", "outage"])
@pytest.mark.settings(singleton_lock_ttl=2)
def test_waiters_get_their_turn_after_trouble(app, lock_server, lock_proxy, trouble):
    room, client = Room(), lock_server.client

    async def main():
        async with hold("a"):
            waiters = [await line_up(client, room.visit(n, "a")) for n in range(2)]
            if trouble == "no wake-ups":
                client.execute_command("ACL", "SETUSER", "default", "resetchannels")
            elif trouble == "flush":
                client.flushall()
            else:
                lock_proxy.refuse()
            waiters.append(asyncio.create_task(room.visit(2, "a")))
            if trouble == "outage":
                await until(lambda: not tickets(client))
                lock_proxy.heal()
            else:  # The newcomer does not hide that the others have lost their tickets.
                await until(lambda: tickets(client) == 3)
        await asyncio.wait_for(asyncio.gather(*waiters), TIMEOUT)

    asyncio.run(main())
    assert (sorted(room.visitors), room.most) == ([0, 1, 2], 1)


@pytest.mark.leaves_keys
def test_the_loop_never_talks_to_redis_even_when_that_is_silent(app, lock_proxy, monkeypatch):
    talkers, use = set(), Pool.use

    def noted(*args, **kwargs):
        talkers.add(threading.current_thread())
        return use(*args, **kwargs)

    async def main():
        async with hold("a") as lease, hold("a") as inner:
            lock_proxy.blackhole()
            lease.give_up_at = time.monotonic()
            assert not inner.held  # It notices before the heartbeat's watch does.
            with pytest.raises(LockLost):
                lease.check()
        with pytest.raises(LockUnavailable, match="Redis cannot be used"):
            async with hold("b", wait=0.2):
                pytest.fail("the block ran without its lock")

    monkeypatch.setattr(Pool, "use", noted)
    with ThreadPoolExecutor(1) as threads:
        loops_thread = threads.submit(threading.current_thread).result()
        threads.submit(asyncio.run, main()).result()

    assert talkers
    assert loops_thread not in talkers


def test_a_waiter_is_woken_by_the_new_master_after_a_failover():
    with SentinelGroup() as group:
        write_old_epoch(group.master.client)
        options = {"master_name": group.NAME}
        settings = {"singleton_lock_url": group.url, "singleton_lock_options": options}
        make_app({"broker_url": "memory://", "singleton_lock_ttl": 3, **settings})
        room = Room()

        async def main():
            async with hold("a"):
                waiter = await line_up(group.master.client, room.visit(0, "a"))
                await asyncio.to_thread(group.fail_over)
            await waiter

        asyncio.run(main())
        assert room.visitors == [0]


def test_a_thousand_requests_take_turns_and_a_third_are_cancelled(app, redis_server, asks):
    import uvicorn
    from fastapi import FastAPI

    api, room, client, handlers = FastAPI(), Room(), redis_server.client, {}

    @api.get("/{number}")
    async def view(number: int):
        handlers[number] = asyncio.create_task(room.visit(number, "a", stay=0.001))
        await asyncio.wait([handlers[number]])
        return "cancelled" if handlers[number].cancelled() else handlers[number].result() or "done"

    async def get(port, number):
        reader, writer = await asyncio.open_connection(HOST, port)
        with contextlib.closing(writer):
            writer.write(b"GET /%d HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n" % number)
            return (await reader.read()).split(b'"')[-2].decode()

    def on_entry(number):
        """One in nine is cancelled inside, one just before its turn, and one far back in line."""
        if number % 9 == 2:
            asyncio.get_running_loop().call_later(0.001, handlers[number + 1].cancel)
        elif number % 9 == 6:
            handlers[number].cancel()

    async def main(listening):
        server = uvicorn.Server(uvicorn.Config(api, log_config=None, access_log=False))
        serving = asyncio.create_task(server.serve([listening]))
        async with hold("a"):
            threads, requests = set(threading.enumerate()), []
            for number in range(1000):
                requests.append(asyncio.create_task(get(listening.getsockname()[1], number)))
                while client.zcard("{singleton}:1:line:lock:a") <= number:
                    await asyncio.sleep(0.001)
            await until(lambda: tickets(client) == 1000)
            before = len(asks)
            await asyncio.sleep(1.2)  # A thread that waits would ask twice.
            assert len(asks) == before
            assert len(set(threading.enumerate()) - threads) <= 2  # The renewer, and until().
            assert client.info("clients")["connected_clients"] <= executor.THREADS + 6
            room.on_entry = on_entry
            for number in range(0, 1000, 9):
                handlers[number].cancel()
        answers = await asyncio.gather(*requests)
        server.should_exit = True
        await serving
        return answers

    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, 4096), most))  # Two for each request.
    with socket.create_server((HOST, reserve_port())) as listening:
        answers = asyncio.run(main(listening))

    assert [n for n, answer in enumerate(answers) if answer != "done"] == list(range(0, 1000, 3))
    assert room.most == 1
    assert room.visitors == sorted(room.visitors)
    assert_nothing_is_held(client)

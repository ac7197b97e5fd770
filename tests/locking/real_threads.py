"""Takes locks from several real threads, in a process that is patched as its argument says."""

import sys

if sys.argv[1] == "eventlet":
    import eventlet as green

    green.monkey_patch()
else:
    import gevent as green
    from gevent import monkey
    from gevent.threadpool import ThreadPool

    monkey.patch_all(thread=sys.argv[1] == "gevent")

import asyncio
import json
import time
from contextlib import suppress

from celery_singleton_lock import LockLost, LockUnavailable, SingletonTask, hold, signals
from celery_singleton_lock.store import store_of
from harness import network_guard, wait_until
from tests.support.apps import app_from_environment

network_guard.enforce()
app, order, lost = app_from_environment(), [], []
store = store_of(app)


def in_real_thread(function, *arguments):
    """The thread ends with the call."""
    if sys.argv[1] == "eventlet":
        thread = green.patcher.original("threading").Thread(target=function, args=arguments)
        thread.start()
        wait_until(lambda: not thread.is_alive(), timeout=10)
    else:
        pool = ThreadPool(1)
        pool.apply(function, arguments)
        pool.kill()


def take(name, wait=5):
    try:
        with hold("a", wait=wait, app=app):
            order.append(name)
    except LockUnavailable:
        order.append(f"{name} gave up")


async def visit(name):
    async with hold("a", wait=5, app=app):
        order.append(name)


def take_in_coroutine(name):
    asyncio.run(visit(name))


async def stay():
    """If it is granted the lock before its cancellation comes, it is cancelled inside."""
    async with hold("a", wait=5, app=app):
        await asyncio.Event().wait()


async def cancel_as_it_asks():
    store.pool.command("CLIENT", "PAUSE", 100)
    cancelled = asyncio.create_task(stay())
    await asyncio.sleep(0.01)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    assert cancelled.cancelled()


def tickets():
    return store.pool.command("ZCARD", store.server.key("line:lock:a"))


def subscriptions():
    return len(store.pool.command("PUBSUB", "CHANNELS", store.server.key("wake:*")))


def line_up(*calls):
    with hold("a"):
        greenlets = []
        for number, call in enumerate(calls, 1):
            greenlets.append(green.spawn(*call))
            wait_until(lambda: tickets() == number, timeout=5, interval=0.005)  # noqa: B023
    for greenlet in greenlets:  # Until it has ended, its event loop keeps another from starting.
        greenlet.wait() if sys.argv[1] == "eventlet" else greenlet.get()


@app.task(base=SingletonTask, locks=["c"], lock_ttl=1)
def lose_lock():
    store.pool.command("DEL", store.server.key("lock:c"))
    time.sleep(5)
    raise AssertionError("the body was not interrupted")


def call_directly():
    with suppress(LockLost):
        lose_lock()


@signals.lock_lost.connect
def note_loss(**_):
    time.sleep(0.01)  # It yields, like a receiver that uses the network.
    lost.append(True)


in_real_thread(take, "first")  # The process's background threads start from this thread.
with hold("a"):
    in_real_thread(take, "impatient", 0.2)
wait_until(lambda: not subscriptions(), "the thread's subscription to end", timeout=2)
line_up((in_real_thread, take, "thread"), (take, "greenlet"), (in_real_thread, take, "other"))
if sys.argv[1] != "eventlet":
    line_up((in_real_thread, take_in_coroutine, "coroutine"), (take_in_coroutine, "main coroutine"))
    with hold("a"):
        asyncio.run(cancel_as_it_asks())
    with hold("b", ttl=1):
        store.pool.command("DEL", store.server.key("lock:b"))
        wait_until(lambda: lost, "the loss to be reported", timeout=5)
    call_directly()
    in_real_thread(call_directly)
wait_until(lambda: subscriptions() <= 1, "the threads' subscriptions to end", timeout=2)
print(json.dumps(order))

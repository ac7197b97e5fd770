"""Twenty greenlets wait for one lock, in a process that is patched as its argument says."""

import sys

if sys.argv[1] == "eventlet":
    import eventlet as green

    green.monkey_patch()
else:
    import gevent as green
    from gevent import monkey

    monkey.patch_all(thread=sys.argv[1] == "gevent")

import json

from celery_singleton_lock import hold
from celery_singleton_lock.store import store_of
from harness import network_guard, wait_until
from tests.support.apps import app_from_environment

network_guard.enforce()
app, order = app_from_environment(), []
store = store_of(app)


def take(number):
    with hold("a", wait=10):
        order.append(number)


def tickets():
    return store.pool.command("ZCARD", store.server.key("line:lock:a"))


def channels():
    return set(store.pool.command("PUBSUB", "CHANNELS", store.server.key("wake:*")))


with hold("a"):
    before, greenlets = channels(), []
    for number in range(20):
        greenlets.append(green.spawn(take, number))
        wait_until(lambda: tickets() == len(greenlets), interval=0.001)
    subscriptions = len(wait_until(lambda: channels() - before))
wait_until(lambda: len(order) == 20, timeout=10)
for greenlet in greenlets:
    greenlet.wait() if sys.argv[1] == "eventlet" else greenlet.get()
print(json.dumps({"subscriptions": subscriptions, "order": order}))

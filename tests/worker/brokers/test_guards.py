"""Rules of the brokers' classes that need no server."""

import queue
from types import SimpleNamespace
from unittest import mock

import pytest
from celery import Celery
from celery.bootsteps import CLOSE, RUN
from kombu import Exchange, Queue, binding

from celery_singleton_lock.worker.brokers import Broker, publisher, routing
from celery_singleton_lock.worker.brokers.copies import MessageCopy
from celery_singleton_lock.worker.brokers.rabbitmq import holding_queues, holds, moved, prefetch
from celery_singleton_lock.worker.patches import kombu_amqp
from tests.support import TIMEOUT


def delivered(exchange="", key="celery", **headers):
    route = {"exchange": exchange, "routing_key": key, "redelivered": False}
    return SimpleNamespace(delivery_info=route, headers=headers)


@pytest.mark.parametrize(
    ("kind", "bound_to", "key", "is_several"),
    [
        ("direct", "a.b", "a.b", True),
        ("direct", "a.*", "a.b", False),
        ("topic", "a.*", "a.b", True),
        ("topic", "a.*", "a.b.c", False),
        ("topic", "a.#", "a", True),
        ("topic", "a.#", "ab", False),
        ("topic", "#.c", "a.b.c", True),
        ("topic", "a+.b", "aa.b", False),
    ],
)
def test_a_message_reaches_several_queues_if_their_bindings_match(kind, bound_to, key, is_several):
    app, exchange = Celery(broker="memory://", set_as_current=False), Exchange("x", kind)
    app.conf.task_queues = [
        Queue("first", exchange, key),
        Queue("second", [binding(exchange, bound_to)]),
        Queue("elsewhere", Exchange("y", kind), key),
    ]

    assert routing.reaches_several_queues(app, delivered("x", key)) == is_several
    assert not routing.reaches_several_queues(app, delivered("", key))


@pytest.mark.parametrize(
    ("rejected_by", "is_rejected_again"), [("celery", False), ("celery.singleton", True)]
)
def test_a_copy_that_was_made_to_be_rejected_runs_if_it_is_replayed(rejected_by, is_rejected_again):
    header = moved.header_for(delivered(), "worker", rejection="reject")
    message = delivered(**header, **{"x-death": [{"reason": "rejected", "queue": rejected_by}]})

    assert (moved.restore(message) == "reject") == is_rejected_again
    assert holding_queues.times_rejected(message) == (not is_rejected_again)


def test_a_running_jobs_message_moves_later_than_a_waiters():
    hold, times = holds.Hold(False, False, False, None), holds.HoldTimes()

    assert [times.seconds_for(hold, True, is_running) for is_running in (False, True)] == [5, 15]


@pytest.mark.parametrize("state", [RUN, CLOSE], ids=["a lost connection", "a shutdown"])
def test_only_a_shutdown_waits_for_the_copies_that_are_being_published(state):
    consumer = mock.Mock(controller=SimpleNamespace(), blueprint=SimpleNamespace(state=state))
    broker = Broker(consumer, bool)

    with mock.patch.object(publisher.Publisher, "wait") as wait:
        broker.stop()

    assert wait.called == (state == CLOSE)


def test_the_publisher_changes_servers_with_uses_read_url():
    def server_of_a_copy():
        outcomes = queue.SimpleQueue()
        copies.publish(copy, outcomes.put)
        assert outcomes.get(timeout=TIMEOUT)
        return copy.publish.call_args.args[0].hostname

    app, copy = Celery(set_as_current=False), mock.Mock(MessageCopy)
    app.conf.update(broker_read_url="memory://read", broker_write_url="memory://write")
    copies = publisher.Publisher(app)
    try:
        assert server_of_a_copy() == "write"
        copies.uses_read_url = True
        assert server_of_a_copy() == "read"
    finally:
        copies.close()


@pytest.fixture
def window(monkeypatch):
    """A channel's window of one message, with a subscription to a queue and its holding queue."""
    for name in ("send_prefetch_count", "send_cancel", "send_subscribe", "is_subscribed"):
        monkeypatch.setattr(kombu_amqp, name, mock.Mock())
    queues = {name: Queue(name) for name in ("celery", "celery.singleton")}
    tasks = mock.Mock(queues=queues.values(), _queues=queues, _active_tags={n: n for n in queues})
    consumer = mock.Mock(task_consumer=tasks, connection_errors=(), initial_prefetch_count=1)
    consumer.connection.connection.server_properties = {"version": "3.10.0"}
    consumer.qos.value = consumer.pool.num_processes = 1
    consumer.pool.is_green = False
    window = prefetch.ChannelWindow(consumer, lambda call: call())
    for name in queues:
        window.subscribed(name, name)
    window.plan = consumer.timer.call_after
    return window


def test_a_window_of_no_messages_cancels_its_subscriptions_until_the_copied_job_ends(window):
    """A prefetch count of 0 would mean no limit."""
    window.delivered(1, "celery")

    free_slot = window.keep_slot(1)
    assert (kombu_amqp.send_cancel.call_count, kombu_amqp.send_subscribe.call_count) == (2, 0)
    free_slot()
    assert kombu_amqp.send_subscribe.call_count == 2


def test_a_delivery_from_the_holding_queue_plans_an_adjustment(window):
    window.delivered(1, "celery")
    assert not window.plan.called
    window.delivered(2, "celery.singleton")
    assert window.plan.called


def test_a_waiter_that_takes_its_slot_again_plans_an_adjustment(window, monkeypatch):
    monkeypatch.setattr(window, "_resize", lambda *_: None)
    window.delivered(1, "celery")

    window.set_slot(1, takes_slot=False)
    assert not window.plan.called
    window.set_slot(1, takes_slot=True)
    assert window.plan.called

"""The private names of kombu and py-amqp that the brokers use. The tests beside this one rely on
what they do; this one says which has gone, and fails for one that is used and not listed. A
worker itself checks those that ``redis_patches.py`` gives as text."""

import ast
import threading
from pathlib import Path

import amqp
import kombu
import pytest
from celery.worker.consumer import Consumer

from celery_singleton_lock.worker import brokers

pytestmark = pytest.mark.core

NAMES = {
    "message": {"_decoded_cache", "_raw", "_state"},
    "consumer": {"_active_tags", "_basic_consume", "_queues", "_receive_callback"},
    "transport": {"_callbacks"},
    "celery's consumer": {"_limit_post_eta", "_limit_task"},
    "lock": {"_is_owned"},
    "amqp channel": {"_confirm_selected"},
    "channel": {
        *("_brpop_read", "_fanout_queues", "_get_message_priority", "_get_pool"),
        *("_in_poll", "_q_for_pri"),
    },
}


def test_every_private_name_is_listed():
    used = {
        node.attr
        for path in Path(brokers.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and ast.unparse(node.value) not in {"self", "super()"}
    }
    assert used == set().union(*NAMES.values())


def test_every_listed_name_exists(redis_server):
    unconnected = amqp.Connection()
    with kombu.Connection(redis_server.url) as connection:
        channel = connection.default_channel
        kombu.Producer(channel).publish("body", routing_key="queue")
        objects = {
            "message": channel.basic_get("queue", no_ack=True),
            "consumer": kombu.Consumer(channel),
            "transport": channel.connection,
            "channel": channel,
            "celery's consumer": Consumer,
            "lock": threading.RLock(),
            "amqp channel": amqp.Channel(unconnected),
        }
        for kind, names in NAMES.items():
            assert {name for name in names if not hasattr(objects[kind], name)} == set()

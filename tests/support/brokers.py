"""The ``broker`` fixture: a test that asks for it runs once on each kind of broker.

    @on_brokers("redis", "quorum")  # without this, on all of BROKERS
    def test_something(celery_setup, broker):
        broker.cut()
        broker.wait_for(ready=0, unacknowledged=3)

Only workers go through ``broker.proxy``, and only for the broker. The caller, the results and the
locks are reached directly. The default queue is "celery" on every broker.
"""

import json
import uuid
from collections.abc import Iterator
from typing import Any

import pytest
from kombu.transport.redis import PRIORITY_STEPS, Channel

from celery_singleton_lock.worker.brokers.holding_queues import SUFFIX
from harness import Proxy, RedisServer
from harness.ports import HOST
from harness.rabbitmq import RabbitControl
from tests.support import TIMEOUT, wait_until
from tests.support.rabbitmq import shared_rabbitmq

__all__ = [
    "BROKERS",
    "RABBITS",
    "broker",
    "broker_first",
    "broker_server",
    "on_brokers",
    "shared_rabbitmq",
]

#: "per-consumer" is classic queues with the prefetch mode of RabbitMQ 4, forced on an older one.
RABBITS = ["classic", "quorum", "per-consumer"]
BROKERS = ["redis", *RABBITS]


def on_brokers(*kinds: str) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("broker_server", kinds, indirect=True)


class Broker:
    #: One of ``BROKERS``.
    kind: str
    #: Before the workers' connections. It can also ``refuse()``, ``blackhole()`` and ``heal()``.
    proxy: Proxy

    def url(self, port: int | None = None) -> str:
        """The broker's address, on its own port unless another is given."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def counts(self, queue: str = "celery") -> tuple[int, int]:
        """How many of a queue's messages are ready, and how many unacknowledged."""
        raise NotImplementedError

    def ready(self, queue: str = "celery") -> int:
        return self.counts(queue)[0]

    def unacknowledged(self, queue: str = "celery") -> int:
        return self.counts(queue)[1]

    def wait_for(
        self, *, ready: int, unacknowledged: int, queue: str = "celery", timeout: float = TIMEOUT
    ) -> None:
        wanted = ready, unacknowledged
        wait_until(
            lambda: self.counts(queue) == wanted,
            lambda: f"{wanted} messages ready and unacknowledged, not {self.counts(queue)}",
            timeout=timeout,
            interval=0.05,
        )

    def cut(self) -> None:
        """Break every worker's connections to the broker. They can connect again at once."""
        self.proxy.cut()


class RedisBroker(Broker):
    def __init__(self, server: RedisServer, proxy: Proxy) -> None:
        self.kind, self.server, self.proxy = "redis", server, proxy
        #: Set this to the ``global_keyprefix``, if the test has one.
        self.prefix = ""

    def url(self, port: int | None = None) -> str:
        return f"redis://{HOST}:{port or self.server.port}/0"

    def settings(self) -> dict[str, Any]:
        return {}

    def counts(self, queue: str = "celery") -> tuple[int, int]:
        with self.server.client.pipeline() as pipe:
            for step in PRIORITY_STEPS:
                pipe.llen(self.prefix + (f"{queue}{Channel.sep}{step}" if step else queue))
            *lengths, held = pipe.hvals(f"{self.prefix}unacked").execute()
        return sum(lengths), sum(json.loads(entry)[2] == queue for entry in held)


class RabbitBroker(Broker):
    def __init__(self, kind: str, control: RabbitControl, proxy: Proxy) -> None:
        self.kind, self.control, self.proxy = kind, control, proxy
        self.vhost = uuid.uuid4().hex

    def url(self, port: int | None = None) -> str:
        return f"amqp://guest:guest@{HOST}:{port or self.control.port}/{self.vhost}"

    def settings(self) -> dict[str, Any]:
        return {
            "classic": {},
            "quorum": {"task_default_queue_type": "quorum"},
            "per-consumer": {"include": ["tests.support.per_consumer"]},
        }[self.kind]

    def counts(self, queue: str = "celery") -> tuple[int, int]:
        """With those of the queue's holding queue."""
        own, held = (self.control.counts(self.vhost, queue + end) for end in ("", SUFFIX))
        return own[0] + held[0], own[1] + held[1]

    def set_policy(self, pattern: str = "^celery$", **terms: int | str) -> None:
        """Limits that no client can see, such as ``message_ttl=2000``."""

        def binary(text: int | str) -> int | str:
            return f'<<"{text}">>' if isinstance(text, str) else text

        pairs = (f"{{{binary(name.replace('_', '-'))}, {binary(v)}}}" for name, v in terms.items())
        self.control.evaluate(
            f"ok = rabbit_policy:set({binary(self.vhost)}, {binary('limits')}, {binary(pattern)}, "
            f"[{', '.join(pairs)}], 0, {binary('queues')}, {binary('tests')})"
        )


@pytest.fixture(params=BROKERS)
def broker_server(request, redis_server) -> Iterator[Broker]:
    """The broker alone, with no app set up to use it."""
    if request.param == "redis":
        with Proxy(redis_server.port) as proxy:
            yield RedisBroker(redis_server, proxy)
        return
    shared = request.getfixturevalue("shared_rabbitmq")
    with shared.control() as control, Proxy(control.port) as proxy:
        rabbit = RabbitBroker(request.param, control, proxy)
        control.add_vhost(rabbit.vhost)
        yield rabbit
        control.delete_vhost(rabbit.vhost)


@pytest.fixture
def broker(request, broker_server, redis_server, celery_setup_config) -> Broker:
    defaults = broker_server.settings() | {"singleton_lock_url": redis_server.url}
    celery_setup_config.update(defaults | celery_setup_config)
    celery_setup_config["broker_url"] = broker_server.url(broker_server.proxy.port)
    request.getfixturevalue("app").conf.broker_url = broker_server.url()
    return broker_server


@pytest.fixture(autouse=True)
def broker_first(request, isolation) -> None:
    """Puts the broker into the settings before a worker starts, in any order of arguments."""
    if "broker" in request.fixturenames:
        request.getfixturevalue("broker")

"""The ``broker`` fixture: a test that asks for it runs once on each kind of broker.

    @on_brokers("redis", "quorum")  # without this, on all of BROKERS
    def test_something(celery_setup, broker):
        broker.cut()
        broker.wait_for(ready=0, unacknowledged=3)

Only workers go through ``broker.proxy``, and only for the broker. The caller, the results and the
locks are reached directly. The default queue is "celery" on every broker.

``CONNECTIONS`` also has the other ways to reach a Redis broker, which a test must ask for.
"""

import json
import ssl
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from kombu.transport.redis import PRIORITY_STEPS, Channel

from celery_singleton_lock.worker.brokers.rabbitmq.holding_queues import SUFFIX
from harness import Proxy, RedisServer, SentinelGroup, release_port, reserve_port
from harness.ports import HOST
from harness.rabbitmq import RabbitControl
from tests.support import TIMEOUT, need, wait_until
from tests.support.rabbitmq import shared_rabbitmq

__all__ = [
    "BROKERS",
    "CONNECTIONS",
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
#: Each kind of connection. "tls" has a user with an ACL, and "prefixed" a ``global_keyprefix``.
CONNECTIONS = ["redis", "sentinel", "tls", "prefixed", "classic", "quorum"]


def on_brokers(*kinds: str) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("broker_server", kinds, indirect=True)


class Broker:
    #: One of ``BROKERS`` or ``CONNECTIONS``.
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

    def wait_until_nobody_fetches(self) -> None:
        """Call it before sending a message that a killed worker must not be given."""


class RedisBroker(Broker):
    kind = "redis"
    #: The ``global_keyprefix``.
    prefix = ""

    def __init__(self, server: RedisServer, proxy: Proxy) -> None:
        self.server, self.proxy = server, proxy

    def url(self, port: int | None = None) -> str:
        return f"redis://{HOST}:{port or self.proxy.target_port}/0"

    def settings(self) -> dict[str, Any]:
        return {}

    def counts(self, queue: str = "celery") -> tuple[int, int]:
        with self.server.client.pipeline() as pipe:
            for step in PRIORITY_STEPS:
                pipe.llen(self.prefix + (f"{queue}{Channel.sep}{step}" if step else queue))
            *lengths, held = pipe.hvals(f"{self.prefix}unacked").execute()
        return sum(lengths), sum(json.loads(entry)[2] == queue for entry in held)

    def wait_until_nobody_fetches(self) -> None:
        # The proxy closes its own connection a moment after a killed worker's. Until then, Redis
        # hands the next message to that worker's BRPOP, and it is lost, as in plain Celery.
        wait_until(lambda: not self.server.client.info("clients")["blocked_clients"], "no BRPOP")


class PrefixedBroker(RedisBroker):
    kind, prefix = "prefixed", "shop:"

    def settings(self) -> dict[str, Any]:
        return {"broker_transport_options": {"global_keyprefix": self.prefix}}


class SentinelBroker(RedisBroker):
    """The proxy stands before the sentinel. Workers reach the master that it names directly."""

    kind = "sentinel"

    def __init__(self, group: SentinelGroup, proxy: Proxy) -> None:
        super().__init__(group.master, proxy)
        self.group = group

    def url(self, port: int | None = None) -> str:
        return super().url(port).replace("redis://", "sentinel://")

    def settings(self) -> dict[str, Any]:
        return {"broker_transport_options": {"master_name": self.group.NAME}}

    def fail_over(self) -> None:
        self.group.fail_over()
        self.server = self.group.replica


class TlsBroker(RedisBroker):
    """Its user may use the keys of plain Celery by their usual patterns, and no other."""

    kind = "tls"
    RULES = "~celery* ~unacked* ~_kombu.* ~*.celery.pidbox* &* +@all -@dangerous"

    def __init__(self, server: RedisServer, proxy: Proxy, certificate: Path) -> None:
        super().__init__(server, proxy)
        self._certificate = certificate
        server.client.execute_command("ACL SETUSER", "app", "on", ">secret", *self.RULES.split())

    def url(self, port: int | None = None) -> str:
        return super().url(port).replace("redis://", "rediss://app:secret@")

    def settings(self) -> dict[str, Any]:
        verified = {"ssl_cert_reqs": int(ssl.CERT_REQUIRED), "ssl_ca_certs": str(self._certificate)}
        return {"broker_use_ssl": verified}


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
    if request.param in RABBITS:
        yield from _rabbit_broker(request)
    elif request.param == "sentinel":
        with SentinelGroup() as group, Proxy(group.sentinel.port) as proxy:
            yield SentinelBroker(group, proxy)
    elif request.param == "tls":
        yield from _tls_broker(request.getfixturevalue("tmp_path"))
    else:
        with Proxy(redis_server.port) as proxy:
            kinds = {"redis": RedisBroker, "prefixed": PrefixedBroker}
            yield kinds[request.param](redis_server, proxy)


def _tls_broker(directory: Path) -> Iterator[Broker]:
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    request = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = f"-subj /CN=tests -addext subjectAltName=IP:{HOST}"
    command = [need("openssl"), *request.split(), *names.split()]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    port = reserve_port()
    options = ["--tls-port", port, "--tls-auth-clients", "no"]
    options += ["--tls-key-file", key, "--tls-cert-file", certificate]
    with RedisServer(*options) as server, Proxy(port) as proxy:
        yield TlsBroker(server, proxy, certificate)
    release_port(port)


def _rabbit_broker(request) -> Iterator[Broker]:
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

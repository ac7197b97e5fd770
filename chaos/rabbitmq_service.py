"""A RabbitMQ as a set-up has it. The two sides of a run share it, each in a vhost of its own."""

import calendar
import contextlib
import re
import time
from collections.abc import Iterator
from typing import Any

from kombu import Connection, Exchange, Queue

from chaos import environments
from chaos.links import Link
from chaos.scenario import CONTROL, LIBRARY, MAX_LENGTH, MESSAGE_TTL
from chaos.setups import Setup
from chaos.wire import Pops
from harness import Proxy, RabbitMQ
from harness.ports import HOST

_DEAD = Queue("dead", Exchange("dead", type="fanout"))
#: As a policy names them. A queue's arguments have "x-" before each.
_LIMITS = {
    "message-ttl": MESSAGE_TTL * 1000,
    "max-length": MAX_LENGTH,
    "dead-letter-exchange": _DEAD.exchange.name,
}


class RabbitService:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._server = RabbitMQ(environments.rabbitmq(setup.rabbitmq))
        self._control = self._server.control
        self.processes = {"rabbitmq": self._server}

    def start(self) -> None:
        self._server.start(wait=False).wait_ready(timeout=300)
        self.version = self._control.evaluate("rabbit_misc:version()").strip('"')
        if not self.version.startswith(f"{self._setup.rabbitmq}."):
            raise RuntimeError(f"RabbitMQ {self._setup.rabbitmq} is needed, not {self.version}")
        for side in (LIBRARY, CONTROL):
            self._control.add_vhost(side)
            if self._setup.limits:
                with self._connect(side) as connection:
                    _DEAD(connection.default_channel).declare()
            if self._setup.limits == "policy":
                self._set_policy(side)

    def _set_policy(self, side: str) -> None:
        pairs = ", ".join(f"{{{_erlang(k)}, {_erlang(v)}}}" for k, v in _LIMITS.items())
        self._control.evaluate(
            f'ok = rabbit_policy:set(<<"{side}">>, <<"limits">>, <<"^celery$">>, [{pairs}], 0, '
            '<<"queues">>, <<"chaos">>)'
        )

    # For clients

    def link(self, node: str, pops: Pops | None = None) -> Link:
        return Link([Proxy(self._server.port)])

    def broker_settings(self, side: str, link: Link) -> dict[str, Any]:
        arguments = {"x-queue-type": self._setup.broker}
        if self._setup.limits == "arguments":
            arguments |= {f"x-{name}": value for name, value in _LIMITS.items()}
        queue = {"exchange": "celery", "routing_key": "celery", "queue_arguments": arguments}
        return {
            "broker_url": f"amqp://guest:guest@{HOST}:{link.port}/{side}",
            "broker_transport_options": {"confirm_publish": True},
            "task_queues": {"celery": queue},
        }

    # The server's own view

    def undelivered(self, side: str) -> int:
        """Messages in any durable queue but the dead letters', also those that a worker has."""
        names = self._control.evaluate(
            "[binary_to_list(element(4, amqqueue:get_name(Q))) || "
            f'Q <- rabbit_amqqueue:list(<<"{side}">>), amqqueue:is_durable(Q)]'
        )
        queues = set(re.findall(r'"([^"]+)"', names)) - {_DEAD.name}
        return sum(sum(self._control.counts(side, queue)) for queue in queues)

    def free_the_stranded(self, side: str, tasks: object) -> list[dict[str, Any]]:
        """There are none: RabbitMQ takes back the messages of a connection that has ended."""
        return []

    def dead_letters(self, side: str) -> Iterator[dict[str, Any]]:
        """The messages that RabbitMQ has dropped, why, and when, to the second."""
        if not self._setup.limits:
            return
        with self._connect(side) as connection:
            while message := _DEAD(connection.default_channel).get(no_ack=True):
                death = message.headers["x-death"][0]
                clock = calendar.timegm(death["time"].timetuple())
                facts = {name: message.headers[name] for name in ("task", "id")}
                at = clock - time.time() + time.monotonic()
                yield facts | {"reason": death["reason"], "at": at}

    def _connect(self, side: str) -> Connection:
        return Connection(f"amqp://guest:guest@{HOST}:{self._server.port}/{side}")

    # Faults

    def restart(self, seconds_down: float) -> None:
        self._server.stop()
        time.sleep(seconds_down)
        self._server.start(wait=False).wait_ready(timeout=300)

    @contextlib.contextmanager
    def memory_alarm(self) -> Iterator[None]:
        self._control.evaluate("vm_memory_monitor:set_vm_memory_high_watermark(0)")
        yield
        self._control.evaluate("vm_memory_monitor:set_vm_memory_high_watermark(0.4)")


def _erlang(value: str | int) -> str:
    return f'<<"{value}">>' if isinstance(value, str) else str(value)

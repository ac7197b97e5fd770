"""The brokers. Each keeps on disk what it has accepted, and so loses nothing when it is killed."""

import json
import time
from typing import Any

from kombu import Connection

from chaos import log
from chaos.scenario import Scenario
from harness import RabbitMQ, RedisServer
from harness.ports import HOST


class RedisBroker:
    def __init__(self, scenario: Scenario) -> None:
        # Only the process is killed, so what it has written needs no fsync.
        self.server = RedisServer("--appendonly", "yes", "--appendfsync", "no")
        self._visibility = scenario.visibility

    def settings(self, port: int) -> dict[str, Any]:
        return {
            "broker_url": f"redis://{HOST}:{port}/0",
            "broker_transport_options": {
                "visibility_timeout": self._visibility,
                "unacked_mutex_expire": 2,
                "unacked_restore_interval": 1,
                "unacked_restore_throttle": 1,
            },
        }

    def undelivered(self) -> int:
        """Messages in the queue, or with a worker that has yet to acknowledge them."""
        return sum(self.server.client.pipeline().llen("celery").hlen("unacked").execute())

    def free_the_stranded(self) -> None:
        """Does now what the visibility timeout would do in the end, and records for what."""
        client = self.server.client
        with Connection(self.server.url) as connection:
            for tag, clock in client.zrange("unacked_index", 0, -1, withscores=True):
                if entry := client.hget("unacked", tag):
                    headers = json.loads(entry)[0]["headers"]
                    since = clock - time.time() + time.monotonic()
                    log.record("stranded", id=headers["id"], task=headers["task"], since=since)
                    connection.default_channel.qos.restore_by_tag(tag)


class RabbitBroker:
    def __init__(self, scenario: Scenario) -> None:
        self.server = RabbitMQ()
        self._queue_type = scenario.broker

    def settings(self, port: int) -> dict[str, Any]:
        return {
            "broker_url": f"amqp://guest:guest@{HOST}:{port}//",
            "broker_transport_options": {"confirm_publish": True},
            "task_default_queue_type": self._queue_type,
        }

    def undelivered(self) -> int:
        return sum(self.server.control.counts("/", "celery"))

    def free_the_stranded(self) -> None:
        """There are none: RabbitMQ takes back the messages of a connection that has ended."""


BROKERS = {"redis": RedisBroker, "classic": RabbitBroker, "quorum": RabbitBroker}

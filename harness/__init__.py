"""Real servers and workers on loopback, for the tests, the demo, the chaos run and the benchmark.

Each one starts on ``start()`` or on entering a ``with`` block, and none outlives this process.
"""

from harness.binaries import find_binary
from harness.celery_processes import Beat, Worker
from harness.fork_server import ForkServer
from harness.journal import Journal, Run, max_overlap
from harness.ports import release_port, reserve_port
from harness.process import Process
from harness.proxy import Proxy
from harness.rabbitmq import RabbitMQ
from harness.redis_groups import RedisCluster, SentinelGroup
from harness.redis_server import RedisServer
from harness.versions import VERSIONS, package_of, running_on
from harness.waiting import wait_until

__all__ = [
    "VERSIONS",
    "Beat",
    "ForkServer",
    "Journal",
    "Process",
    "Proxy",
    "RabbitMQ",
    "RedisCluster",
    "RedisServer",
    "Run",
    "SentinelGroup",
    "Worker",
    "find_binary",
    "max_overlap",
    "package_of",
    "release_port",
    "reserve_port",
    "running_on",
    "wait_until",
]

"""What goes wrong. Each fault undoes itself before it returns.

Workers, added workers, the network, Redis and the broker each have a lane, and all run at once.
The seed fixes their order, victims and lengths, but not how they interleave with the work.
"""

import contextlib
import os
import random
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from chaos import log
from chaos.cluster import ADDED, WORKERS, Cluster
from chaos.scenario import SHORT_VISIBILITY, TTL
from harness import wait_until

#: Well inside a lease, about its end, beyond it, and long enough for a second delivery.
LENGTHS = (TTL / 4, TTL * 0.9, TTL * 1.5, SHORT_VISIBILITY + 1.5)

Fault = Callable[[Cluster, str, float], None]


def kill_child(cluster: Cluster, node: str, seconds: float) -> None:
    os.kill(_busy_child(cluster, node), signal.SIGKILL)


def freeze_child(cluster: Cluster, node: str, seconds: float) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(_busy_child(cluster, node), signal.SIGSTOP)
    time.sleep(seconds)
    cluster.workers[node].thaw()


def kill_worker(cluster: Cluster, node: str, seconds: float) -> None:
    cluster.note_a_crash(node)
    cluster.kill_worker(node)
    cluster.start_worker(node)


def freeze_worker(cluster: Cluster, node: str, seconds: float) -> None:
    """For longer than a lease, so that a holder wakes up with a stale one."""
    cluster.workers[node].freeze()
    time.sleep(max(seconds, TTL * 1.25))
    cluster.workers[node].thaw()


def stop_worker(cluster: Cluster, node: str, seconds: float) -> None:
    shut_down(cluster, node, seconds)
    cluster.start_worker(node)


def rolling_deploy(cluster: Cluster, node: str, seconds: float) -> None:
    """Each worker in turn. The next is stopped once the last one's successor is ready."""
    for worker in WORKERS:
        _strike(stop_worker, cluster, worker, min(seconds, TTL))


def add_worker(cluster: Cluster, node: str, seconds: float) -> None:
    """As an autoscaler does: it takes a share of the work, and is shut down again."""
    cluster.start_worker(node)
    time.sleep(TTL + seconds)
    _strike(shut_down, cluster, node, min(seconds, TTL))


def shut_down(cluster: Cluster, node: str, seconds: float) -> None:
    """As Kubernetes does: a warm shutdown, and a kill if that takes too long."""
    cluster.note_a_crash(node)
    cluster.workers[node].signal(signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        cluster.workers[node].wait(seconds)
    cluster.kill_worker(node)


def delay(cluster: Cluster, node: str, seconds: float) -> None:
    cluster.proxies[node].latency = TTL / 10
    time.sleep(seconds)
    cluster.proxies[node].latency = 0


def cut(cluster: Cluster, node: str, seconds: float) -> None:
    cluster.proxies[node].cut()


def refuse(cluster: Cluster, node: str, seconds: float) -> None:
    cluster.proxies[node].refuse()
    time.sleep(seconds)
    cluster.proxies[node].heal()


def blackhole(cluster: Cluster, node: str, seconds: float) -> None:
    """What was sent meanwhile reaches Redis late, when its sender has given up."""
    cluster.proxies[node].blackhole()
    time.sleep(seconds)
    cluster.proxies[node].heal()


def drop_replies(cluster: Cluster, node: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds

    def is_script(request: bytes) -> bool:
        return b"EVALSHA" in request and time.monotonic() < deadline

    while (left := deadline - time.monotonic()) > 0:
        cluster.proxies[node].drop_reply(is_script, skip=1).wait(left)


def restart_redis(cluster: Cluster, node: str, seconds: float) -> None:
    cluster.redis.stop()
    time.sleep(seconds / 4)
    cluster.redis.start()


def flush_redis(cluster: Cluster, node: str, seconds: float) -> None:
    cluster.redis.client.flushall()


def freeze_redis(cluster: Cluster, node: str, seconds: float) -> None:
    cluster.redis.freeze()
    time.sleep(seconds / 2)
    cluster.redis.thaw()


def cut_broker(cluster: Cluster, node: str, seconds: float) -> None:
    cluster.broker_proxies[node].cut()


def refuse_broker(cluster: Cluster, node: str, seconds: float) -> None:
    cluster.broker_proxies[node].refuse()
    time.sleep(seconds)
    cluster.broker_proxies[node].heal()


def delay_broker(cluster: Cluster, node: str, seconds: float) -> None:
    cluster.broker_proxies[node].latency = TTL / 10
    time.sleep(seconds)
    cluster.broker_proxies[node].latency = 0


def restart_broker(cluster: Cluster, node: str, seconds: float) -> None:
    cluster.broker.server.stop()
    time.sleep(seconds / 4)
    cluster.broker.server.start()


def _strike(fault: Fault, cluster: Cluster, node: str, seconds: float) -> None:
    began = time.monotonic()
    # A worker that has crashed cannot be struck. The checker is told of that crash.
    with contextlib.suppress(ProcessLookupError):
        fault(cluster, node, seconds)
    log.record("fault", kind=fault.__name__, node=node, at=began, end=time.monotonic())


def _busy_child(cluster: Cluster, node: str) -> int:
    """The child that was last seen in a body."""
    children = cluster.workers[node].child_pids()
    if not children:
        raise ProcessLookupError
    busy = [start["pid"] for start in _under_way(cluster) if start["pid"] in children]
    return (busy or children)[-1]


def _await_a_run(cluster: Cluster, node: str) -> None:
    """A fault proves most when it strikes a holder. Redis should forget one that has far to go."""
    now = time.monotonic()

    def is_target(start: dict) -> bool:
        fits = start["seconds"] > TTL if node == "redis" else start["node"] == node
        return fits and start["at"] > now

    if node == "redis" or node in WORKERS:
        with contextlib.suppress(TimeoutError):
            timeout = 6 if node == "redis" else 1
            wait_until(lambda: any(map(is_target, _under_way(cluster))), timeout=timeout)


def _under_way(cluster: Cluster) -> list[dict]:
    """The starts of recent runs that have not ended."""
    recent = log.read(cluster.directory / "history.jsonl", last_bytes=8000)
    ended = {event["run"] for event in recent if event["event"] == "end"}
    return [event for event in recent if event["event"] == "start" and event["run"] not in ended]


class Lane(NamedTuple):
    name: str
    #: The mean time between faults.
    pause: float
    #: Each fault, and the nodes that it can strike.
    faults: dict[Fault, tuple[str, ...]]

    def run(self, cluster: Cluster, seed: int, over: threading.Event) -> None:
        rng = random.Random(f"{seed} {self.name}")
        while True:  # Dealt like cards, so that even a short run sees most kinds.
            for fault in rng.sample(list(self.faults), len(self.faults)):
                node, seconds = rng.choice(self.faults[fault]), rng.choice(LENGTHS)
                if over.wait(rng.uniform(0.2, 1.8) * self.pause):
                    return
                _await_a_run(cluster, node)
                _strike(fault, cluster, node, seconds)


_WORKERS = tuple(WORKERS)
_PREFORK = tuple(node for node, (pool, _) in WORKERS.items() if pool == "prefork")
_CLIENTS = ("caller", *WORKERS)
LANES = [
    Lane(
        "workers",
        2,
        dict.fromkeys([kill_child, freeze_child], _PREFORK)
        | dict.fromkeys([kill_worker, freeze_worker, stop_worker], _WORKERS)
        | {rolling_deploy: ("workers",)},
    ),
    Lane("added workers", 6, {add_worker: tuple(ADDED)}),
    Lane("network", 2, dict.fromkeys([delay, cut, refuse, blackhole, drop_replies], _CLIENTS)),
    Lane("redis", 8, dict.fromkeys([restart_redis, flush_redis, freeze_redis], ("redis",))),
    Lane(
        "broker",
        5,
        dict.fromkeys([cut_broker, refuse_broker, delay_broker], _CLIENTS)
        | {restart_broker: ("broker",)},
    ),
]

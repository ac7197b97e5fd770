"""When the faults strike.

Workers, added workers, the network, Redis and the broker each have a lane, and all run at once.
The seed fixes the faults' order, victims and lengths, but not how they interleave with the work.
Each fault strikes both sides of the run at the same moment.
"""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from chaos import faults
from chaos.scenario import STALL, TTL, Scenario
from chaos.setups import ADDED, SETUPS, Setup
from chaos.side import Side
from harness import wait_until

#: Well inside a lease, about its end, beyond it, and long enough to be taken for dead.
LENGTHS = (TTL / 4, TTL * 0.9, TTL * 1.5, STALL)
#: The victims of the faults that strike a server.
_SERVERS = ("redis", "broker")
_OF_LOCK_LINKS = (faults.delay, faults.cut, faults.refuse, faults.silence, faults.drop_replies)
_OF_BROKER_LINKS = (
    faults.delay_broker,
    faults.cut_broker,
    faults.refuse_broker,
    faults.silence_broker,
)


class Lane(NamedTuple):
    name: str
    #: The mean time between faults.
    pause: float
    #: Each fault, and the nodes that it can strike.
    faults: dict[Callable, Sequence[str]]

    def run(self, sides: Sequence[Side], scenario: Scenario, over: threading.Event) -> None:
        rng = random.Random(f"{scenario.seed} {self.name}")
        while True:  # Each fault comes once in each round, so that even a short run sees most.
            for fault in rng.sample(list(self.faults), len(self.faults)):
                node, seconds = rng.choice(self.faults[fault]), rng.choice(LENGTHS)
                if over.wait(rng.uniform(0.2, 1.8) * self.pause * scenario.calm):
                    return
                _await_a_run(sides[0], node)
                _strike(fault, sides, node, seconds)


def lanes_of(scenario: Scenario) -> Iterator[Lane]:
    for lane in _all_lanes(SETUPS[scenario.setup]):
        wanted = (
            f for f in lane.faults if scenario.faults is None or f.__name__ in scenario.faults
        )
        if victims := {fault: lane.faults[fault] for fault in wanted}:
            yield lane._replace(faults=victims)


def faults_of(setup: Setup) -> list[str]:
    return [fault.__name__ for lane in _all_lanes(setup) for fault in lane.faults]


def _all_lanes(setup: Setup) -> Iterator[Lane]:
    workers = list(setup.workers)
    prefork = [node for node, (pool, _) in setup.workers.items() if pool == "prefork"]
    clients = ["caller", *workers]
    of_children = [faults.kill_child, faults.freeze_child, faults.stall_main]
    of_workers = [faults.kill_worker, faults.freeze_worker, faults.stop_worker]
    yield Lane(
        "workers",
        2,
        dict.fromkeys(of_children, prefork)
        | dict.fromkeys([*of_workers, faults.soft_shutdown], workers)
        | {faults.rolling_deploy: ["workers"]},
    )
    yield Lane("added workers", 15, {faults.add_worker: list(ADDED)})
    of_replies = {} if setup.rabbitmq else {faults.drop_broker_reply: workers}
    of_lock_links = dict.fromkeys(_OF_LOCK_LINKS, clients)
    yield Lane("network", 2, of_lock_links | (of_replies if setup.shared else {}))

    of_redis = [faults.restart_redis, faults.flush_redis, faults.freeze_redis, faults.fill_redis]
    # RabbitMQ's dead letters are the evidence of what limits drop, and a restart loses some.
    of_broker = [] if setup.limits else [faults.restart_broker]
    of_broker += [faults.memory_alarm] if setup.rabbitmq else [faults.fill_broker]
    if not setup.shared:  # An old snapshot of a broker would lose messages, whatever workers do.
        of_redis += [faults.restore_snapshot]
    if setup.broker == "sentinel":
        of_redis += [faults.fail_over_redis]
        of_broker += [faults.fail_over_broker]
    yield Lane("redis", 10, dict.fromkeys(of_redis, ("redis",)))
    if not setup.shared:
        yield Lane("broker's network", 5, dict.fromkeys(_OF_BROKER_LINKS, clients) | of_replies)
        yield Lane("broker", 60 if setup.rabbitmq else 20, dict.fromkeys(of_broker, ("broker",)))


def _strike(fault: Callable, sides: Sequence[Side], node: str, seconds: float) -> None:
    if node in _SERVERS:
        began = time.monotonic()
        fault(sides[0].servers, seconds)
        for side in sides:
            side.record("fault", kind=fault.__name__, node=node, at=began, end=time.monotonic())
        return
    struck = [side for side in sides if side.lock_links or fault not in _OF_LOCK_LINKS]
    with ThreadPoolExecutor(len(struck)) as threads:
        list(threads.map(lambda side: faults.strike(fault, side, node, seconds), struck))


def _await_a_run(side: Side, node: str) -> None:
    """A fault proves most when it strikes a holder. Redis should forget one that has far to go."""
    now = time.monotonic()

    def is_target(start: dict) -> bool:
        fits = start["seconds"] > TTL if node == "redis" else start["node"] == node
        return fits and start["event"] == "start" and start["at"] > now

    if node == "redis" or node in side.setup.workers:
        with contextlib.suppress(TimeoutError):
            timeout = 6 if node == "redis" else 1.5
            wait_until(
                lambda: any(map(is_target, faults.under_way(side))), timeout=timeout, interval=0.1
            )

"""The set-ups that chaos runs on.

Every one has a worker of each pool. The other choices are covered in pairs, not in every
combination: ``missing_pairs()`` names the pairs that no set-up has.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple


class Setup(NamedTuple):
    #: On Redis "plain", "sentinel" or "tls", which also has an ACL. On RabbitMQ, the queue's type.
    broker: str
    celery: str
    #: Whether the locks are on the broker's Redis, with no setting of their own.
    shared: bool = False
    #: Redis: kombu's ``global_keyprefix``.
    prefix: str = ""
    #: RabbitMQ's major version.
    rabbitmq: int = 0
    #: RabbitMQ: what gives the queue a TTL, a length limit and a dead-letter exchange. Clients can
    #: see "arguments", and cannot see a "policy".
    limits: str = ""

    @property
    def workers(self) -> dict[str, tuple[str, int]]:
        """Each worker's pool and concurrency."""
        second = "prefork-2" if self.celery in ("5.5", "5.6") else SPAWNED
        return {
            "prefork": ("prefork", 3),
            second: ("prefork", 2),
            "threads": ("threads", 4),
            "gevent": ("gevent", 8),
            "solo": ("solo", 1),
        }

    def __str__(self) -> str:
        if self.rabbitmq:
            limits = f", limits by {self.limits}" if self.limits else ""
            return f"RabbitMQ {self.rabbitmq}, {self.broker} queue{limits}"
        kind = {"plain": "Redis", "sentinel": "Sentinel", "tls": "Redis, TLS and ACL"}[self.broker]
        prefix = ", key prefix" if self.prefix else ""
        return f"{kind}{prefix}, locks {'on the broker' if self.shared else 'apart'}"


#: The worker whose children are spawned instead of forked, which needs Celery 5.7.
SPAWNED = "spawned"
#: A worker that runs only now and then.
ADDED = {"added": ("prefork", 2)}

SETUPS = {
    "redis": Setup("plain", "5.7", shared=True),
    "redis-prefix": Setup("plain", "5.5", prefix="shop:"),
    "sentinel": Setup("sentinel", "5.6"),
    "sentinel-prefix": Setup("sentinel", "5.7", shared=True, prefix="shop:"),
    "tls": Setup("tls", "5.5"),
    "tls-prefix": Setup("tls", "5.6", shared=True, prefix="shop:"),
    "classic-4": Setup("classic", "5.7", rabbitmq=4),
    "classic-3": Setup("classic", "5.5", rabbitmq=3),
    "classic-4-limits": Setup("classic", "5.6", rabbitmq=4, limits="policy"),
    "quorum-3": Setup("quorum", "5.6", rabbitmq=3),
    "quorum-3-limits": Setup("quorum", "5.7", rabbitmq=3, limits="arguments"),
    "quorum-4-limits": Setup("quorum", "5.5", rabbitmq=4, limits="arguments"),
}


def _choices(setup: Setup) -> list[str]:
    if setup.rabbitmq:
        own = [f"RabbitMQ {setup.rabbitmq}", "limits" if setup.limits else "no limits"]
    else:
        own = ["a prefix" if setup.prefix else "no prefix"]
        own += ["locks on the broker" if setup.shared else "locks apart"]
    return [setup.broker, *own, f"Celery {setup.celery}"]


def missing_pairs() -> Iterator[tuple[str, str]]:
    for on_rabbitmq in (False, True):
        rows = [_choices(each) for each in SETUPS.values() if bool(each.rabbitmq) == on_rabbitmq]
        covered = {pair for row in rows for pair in itertools.combinations(row, 2)}
        for first, second in itertools.combinations(zip(*rows, strict=True), 2):
            yield from sorted(set(itertools.product(first, second)) - covered)

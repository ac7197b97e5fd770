"""What a run is asked to do."""

from dataclasses import dataclass

#: The lease, in seconds.
TTL = 2
#: The options of those names, for the tasks that have them. Faults often outlast ``MAX_HOLD``.
DEBOUNCE, LOCK_WAIT, MIN_INTERVAL, MAX_HOLD = 0.3, 0.3, TTL / 2, 2 * TTL
#: A body works in steps of this many seconds.
STEP = 0.05
#: Celery's ``worker_soft_shutdown_timeout``, and the length of a stall. Both are several leases.
SOFT_SHUTDOWN = STALL = 4 * TTL
#: The limits of a RabbitMQ queue that has any. Jobs often wait for a lock for longer than this TTL.
MESSAGE_TTL, MAX_LENGTH = 5 * TTL, 100
#: The two sides of a run. They get the same calls and faults, but the control is plain Celery.
LIBRARY, CONTROL = "library", "control"


@dataclass(frozen=True)
class Scenario:
    #: A key of ``setups.SETUPS``.
    setup: str
    seed: int
    seconds: float
    #: Calls of singletons, and of ordinary tasks, each second.
    rate: float
    ordinary_rate: float
    #: What the pauses between faults are multiplied by.
    calm: float
    #: The versions of the library. With two, each makes half the calls, and a worker changes
    #: version at each restart.
    versions: tuple[str, ...]
    #: A key of ``plants.PLANTS``.
    plant: str | None
    #: The only faults, and the only kinds of call to singletons. None stands for all.
    faults: tuple[str, ...] | None
    kinds: tuple[str, ...] | None
    #: Seconds that the workers get to finish once the faults have ended.
    patience: float

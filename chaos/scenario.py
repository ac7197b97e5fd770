"""What a run is asked to do."""

from dataclasses import dataclass

#: The lease, in seconds.
TTL = 2
#: A visibility timeout so short that a Redis broker itself soon brings back a dead worker's jobs.
SHORT_VISIBILITY = 5
#: The options of those names, for the tasks that have them. Faults often outlast ``MAX_HOLD``.
DEBOUNCE, MIN_INTERVAL, MAX_HOLD = 0.3, TTL / 2, 2 * TTL


@dataclass(frozen=True)
class Scenario:
    seed: int
    seconds: float
    rate: float
    #: A key of ``brokers.BROKERS``.
    broker: str
    #: Each worker keeps its locks under its own prefix, and so excludes nobody.
    break_lock: bool
    #: The released version makes half the calls, and a worker changes version at a restart.
    mix: bool
    #: Also demand what the released version does not promise: see ``checker.STRICT_CHECKS``.
    #: Tasks then acknowledge early unless they say otherwise, and some calls name a tenant.
    strict: bool
    #: A Redis broker's visibility timeout.
    visibility: float

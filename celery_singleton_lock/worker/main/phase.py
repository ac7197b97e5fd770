"""The phases of a delivery in the main process, and the moves between them.

The top row is the way of most jobs, which ask for their locks only in the pool. A job goes through
``WAITING``, if only for an instant, when it has named locks or the policy "wait", when its message
may be a copy or has a ticket number, when its call has chosen another policy, while Redis is down,
and after it has found a lock taken in the pool. On the plain path no job does.

    RECEIVED ----------------------> IN_POOL --> RUNNING ---> ACKNOWLEDGED or REJECTED
     ^  |                               ^         |   |                ^
     |  +--> WAITING ----> READY -------+         |   +--> UNFINISHED -+
     |          |            |                    |
     |          +------------+--> GIVEN_BACK      |
     |                                            |
     +---------------- MUST_WAIT <----------------+

``MOVES`` has the rarer moves too. Only ``Mover.move``, in ``mover.py``, changes a phase.
"""

from __future__ import annotations

from enum import Enum


class Phase(str, Enum):
    """Where a delivery is in the main process. It is kept only in memory, and is neither a run's
    state in Redis nor Celery's task state."""

    #: Celery has made its request. It may be waiting for its countdown or Celery's ``rate_limit``.
    #: A request also passes through this phase again after ``MUST_WAIT``.
    RECEIVED = "received"
    #: It waits for a lock, a rate, a pause, another delivery or Redis. It takes no pool slot, and
    #: usually no prefetch slot.
    WAITING = "waiting"
    #: Its turn in line has come, and it waits for a pool slot. It takes a prefetch slot again. Its
    #: permits are at most reserved: only the pool is granted locks. A message that the pool only
    #: has to end, such as a cancelled one, is ready too.
    READY = "ready"
    #: It has been sent to the pool, which has not accepted it yet.
    IN_POOL = "in the pool"
    #: The pool has accepted it. There it asks for its locks, and then runs its body. Whether it
    #: holds them yet is told only by ``PoolLeases.has_locks``.
    RUNNING = "running"
    #: It could not have its locks, and the consumer's loop has yet to decide where it waits.
    MUST_WAIT = "must wait"
    #: Celery is done with it, but has neither acknowledged nor rejected it, as when a cold shutdown
    #: stops a job. Its message stays unacknowledged, and is delivered again once this worker has
    #: stopped.
    UNFINISHED = "unfinished"
    ACKNOWLEDGED = "acknowledged"
    REJECTED = "rejected"
    #: The broker is to deliver the message again, to this worker or to another.
    GIVEN_BACK = "given back"
    #: On the plain path: a copy with a countdown is being published, to wait in its place. It stays
    #: in this phase when the broker's class acknowledges it, once the copy is confirmed.
    REPUBLISHED = "republished"


#: The ways in which Celery ends a request. It may do so before the job has started: it
#: acknowledges a revoked or expired one, and a task's own ``Request`` class can reject any.
ENDS = frozenset({Phase.UNFINISHED, Phase.ACKNOWLEDGED, Phase.REJECTED})

#: For each phase, the phases that can follow it.
MOVES: dict[Phase, frozenset[Phase]] = {
    Phase.RECEIVED: ENDS
    | {
        Phase.IN_POOL,
        Phase.WAITING,
        Phase.REPUBLISHED,
        Phase.MUST_WAIT,  # Redis is down, and the worker is on the plain path.
        Phase.GIVEN_BACK,  # The connection that delivered it has been lost, or is closing.
        Phase.RUNNING,  # A task's own ``Strategy`` has called the pool itself.
    },
    Phase.WAITING: ENDS | {Phase.READY, Phase.GIVEN_BACK},
    Phase.READY: ENDS | {Phase.IN_POOL, Phase.GIVEN_BACK},
    # It can be given back only while it is in the queue in front of a prefork pool.
    Phase.IN_POOL: ENDS | {Phase.RUNNING, Phase.GIVEN_BACK},
    # It is accepted again if the pool has sent it to a second child, because the first died.
    Phase.RUNNING: ENDS | {Phase.MUST_WAIT, Phase.RUNNING},
    Phase.MUST_WAIT: ENDS | {Phase.RECEIVED},
    # It is unfinished twice if Celery reports first its time limit and then the end of its child.
    Phase.UNFINISHED: ENDS,
    # If the broker refuses the copy, the original asks for its locks again.
    Phase.REPUBLISHED: frozenset({Phase.IN_POOL}),
    Phase.ACKNOWLEDGED: frozenset(),
    Phase.REJECTED: frozenset(),
    Phase.GIVEN_BACK: frozenset(),
}

#: Moves that are expected, and do nothing. Celery goes on calling a request's hooks after it has
#: acknowledged or rejected it: a terminated job is acknowledged at once, and fails when it dies.
IGNORED_MOVES = frozenset(
    (before, to) for before in (Phase.ACKNOWLEDGED, Phase.REJECTED) for to in (Phase.RUNNING, *ENDS)
)

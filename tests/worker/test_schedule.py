"""A worker keeps no alarm for a waiter that has left, and loses none for one that stays."""

import math
from types import SimpleNamespace

from celery_singleton_lock.worker.main.schedule import Alarms


def test_the_alarms_of_waiters_that_have_left_are_dropped():
    waiting = {str(n): SimpleNamespace(token=str(n), expires_at=86400 + n) for n in range(300)}
    alarms = Alarms(waiting, lambda ticket: (math.inf, ticket.expires_at))
    for ticket in waiting.values():
        alarms.set(ticket, ticket.expires_at)
    stays = waiting["7"]

    waiting.clear()
    waiting["7"] = stays
    assert (list(alarms.pop_due(now=1)), len(alarms)) == ([], 1)
    assert (list(alarms.pop_due(now=stays.expires_at)), len(alarms)) == ([stays], 0)

"""A worker keeps no timer for a waiter that has left, and loses none for one that stays."""

import math
from types import SimpleNamespace

from celery_singleton_lock.worker.main.schedule import WaiterTimers


def test_the_alarms_of_waiters_that_have_left_are_dropped():
    waiting = {str(n): SimpleNamespace(token=str(n), expires_at=86400 + n) for n in range(300)}
    timers = WaiterTimers(waiting, lambda ticket: (math.inf, ticket.expires_at))
    for ticket in waiting.values():
        timers.set(ticket, ticket.expires_at)
    stays = waiting["7"]

    waiting.clear()
    waiting["7"] = stays
    assert (list(timers.pop_due(now=1)), len(timers)) == ([], 1)
    assert (list(timers.pop_due(now=stays.expires_at)), len(timers)) == ([stays], 0)

"""A soft time limit is a signal, so it can land on any line of the library that a body calls."""

import itertools
import sys

import pytest
from celery import shared_task
from celery.exceptions import SoftTimeLimitExceeded
from kombu import serialization

from celery_singleton_lock import SingletonTask, hold
from celery_singleton_lock.store import pool, store_of
from tests.support import TIMEOUT, wait_until
from tests.support.leaks import library_keys
from tests.support.lines import LONG_TTL


@shared_task(base=SingletonTask, ignore_result=True)
def other(number):
    pass


# Its claim is not overdue before the test ends.
@shared_task(base=SingletonTask, ignore_result=True, lock_ttl=10 * LONG_TTL)
def queued():
    pass


def hold_a_lock(number):
    with hold(f"lock:{number}"):
        pass


WAYS = {"hold": hold_a_lock, "direct call": other, "duplicate": lambda _: queued.delay()}


def interrupt(action, at):
    """Whether the limit fired, at that line of the library's, and whether it came through."""
    lines, fired = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("celery_singleton_lock"):
            return None
        if frame.f_code.co_name == "__del__":  # Python drops errors there, in Celery's results too.
            return None
        if event in ("call", "line") and next(lines) == at:
            fired.append(True)
            raise SoftTimeLimitExceeded
        return trace

    sys.settrace(trace)
    try:
        action()
    except SoftTimeLimitExceeded:
        return True, True
    finally:
        sys.settrace(None)
    return bool(fired), False


@shared_task
def interrupted(way, at):
    WAYS[way](-1)  # connects
    return interrupt(lambda: WAYS[way](at), at)


@pytest.mark.worker(concurrency=1)
@pytest.mark.settings(
    singleton_lock_options={"max_connections": 100}, task_routes={"*.queued": {"queue": "nobody"}}
)
@pytest.mark.leaves_keys
@pytest.mark.parametrize("way", WAYS)
def test_the_body_gets_its_limit_and_no_lock_outlives_it(celery_setup, redis_server, way):
    first = queued.delay()
    before = library_keys(redis_server.client)

    for at in itertools.count():
        fired, came_through = interrupted.delay(way, at).get(TIMEOUT)
        assert fired == came_through, at
        if not fired:
            break

    assert at > 50
    assert queued.delay().id == first.id
    wait_until(lambda: library_keys(redis_server.client) == before, "every lock to free")


@shared_task
def hold_around_an_eager_task():
    with hold("outer") as lease:
        other.apply([1])
        return lease.held


def test_the_end_of_an_eager_task_leaves_its_callers_locks(celery_setup):
    assert hold_around_an_eager_task.delay().get(TIMEOUT) is True


def test_a_connection_that_was_never_given_back_is_replaced(app, monkeypatch):
    app.conf.singleton_lock_options = {"max_connections": 1}
    monkeypatch.setattr(pool, "LOST_AFTER", 0.01)
    ping = store_of(app).pool.command

    for at in itertools.count():
        if not interrupt(lambda: ping("PING"), at)[0]:
            break
        assert ping("ECHO", at) == b"%d" % at


@pytest.mark.leaves_keys
def test_a_limit_is_not_taken_for_a_serializers_error(app):
    limits = [SoftTimeLimitExceeded()]

    def encode(value):
        if limits:
            raise limits.pop()
        return "[]"

    serialization.register("interrupted", encode, None, "application/x-interrupted")
    try:
        with pytest.raises(SoftTimeLimitExceeded):
            other.apply_async([{"a": 1}], serializer="interrupted")
    finally:
        serialization.unregister("interrupted")

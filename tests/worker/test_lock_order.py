"""A thread that needs the waiters' mutex and the broker's takes them in that order."""

import os
import threading

import pytest
from celery import shared_task, signals

from celery_singleton_lock import SingletonTask, hold
from celery_singleton_lock.worker.main.line import Line
from celery_singleton_lock.worker.patches.mutexes import is_held_by_this_thread
from tests.support import journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.deliveries import wait_in_line
from tests.support.stories import values, work


class WatchedMutex:
    """Notes, once each, the orders in which it is taken, and whether the loop's thread does so."""

    def __init__(self, broker_mutex):
        self._mutex, self._broker_mutex, self._seen = threading.RLock(), broker_mutex, set()
        self._is_owned = self._mutex._is_owned

    def __enter__(self):
        is_inverted = is_held_by_this_thread(self._broker_mutex) and not self._is_owned()
        is_loop = threading.current_thread() is threading.main_thread()
        self._mutex.acquire()
        if (is_inverted, is_loop) not in self._seen:
            self._seen.add((is_inverted, is_loop))
            journal.work("mutex", is_inverted=is_inverted, is_loop=is_loop)

    def __exit__(self, *_):
        self._mutex.release()


@signals.worker_init.connect
def watch_the_mutex(**_):
    def init(line, store, consumer, broker, *rest):
        original(line, store, consumer, broker, *rest)
        line.waiters.mutex = WatchedMutex(broker._mutex)

    if os.environ.get("WATCH_MUTEX"):
        original, Line.__init__ = Line.__init__, init


@shared_task(base=SingletonTask, locks=["printer"])
def print_page(number):
    return work(number)


@shared_task
def long_job():
    return work("long", "go")


@pytest.mark.worker(pool="solo", env={"WATCH_MUTEX": "1"})
@on_brokers("redis")
def test_the_thread_that_works_during_a_solo_job_keeps_to_the_order(celery_setup, broker):
    def taken():
        return {
            (run.details["is_loop"], run.details["is_inverted"]) for run in journal.runs("mutex")
        }

    with hold("printer"):
        result = print_page.delay(1)
        wait_in_line(celery_setup, result)
        long_job.delay()
        wait_until(lambda: not all(is_loop for is_loop, _ in taken()), "that thread's first tick")
    journal.open("go")

    assert values([result]) == [1]
    assert taken() == {(True, False), (False, False)}

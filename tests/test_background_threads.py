"""Background threads end when they are told to, but never while they have work."""

import threading

from celery_singleton_lock.runtime import threads
from tests.support import TIMEOUT, wait_until


def alive(name):
    return [each for each in threading.enumerate() if each.name == f"singleton-{name}"]


def test_a_thread_ends_in_the_middle_of_a_long_pause_and_cleans_up():
    stepped, should_end, cleaned_up = (threading.Event() for _ in range(3))
    threads.repeat(
        lambda: stepped.set() or 3600, should_end.is_set, name="paused", then=cleaned_up.set
    )
    assert stepped.wait(TIMEOUT)

    should_end.set()

    assert cleaned_up.wait(TIMEOUT)
    wait_until(lambda: not alive("paused"), "the thread to end")


def test_an_on_demand_thread_outlives_a_worker_while_it_has_work_and_starts_again():
    work, steps = ["a lease"], []

    def run(until):
        threads.repeat(lambda: steps.append(1) or 0.01, until, name="on-demand")

    thread = threads.OnDemandThread(run, lambda: bool(work))
    for _ in range(2):
        thread.ensure_running()
        thread.ensure_running()
        assert len(alive("on-demand")) == 1

        threads.wind_down()
        steps.clear()
        wait_until(lambda: len(steps) > 2, "the thread to go on")
        work.clear()
        wait_until(lambda: not alive("on-demand"), "the thread to end")
        work.append("another lease")

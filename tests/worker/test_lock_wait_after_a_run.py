"""With ``lock_wait=0``, a job does not fail for a run that has only to release its locks."""

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.deliveries import wait_in_line

pytestmark = pytest.mark.worker(concurrency=2)


class SlowToRelease(SingletonTask):
    def after_return(self, status, value, task_id, args, kwargs, error):
        journal.work("after_return", gate=kwargs["gate"])


def define(policy):
    @shared_task(
        name=f"impatient {policy}",
        base=SlowToRelease,
        bind=True,
        on_duplicate=policy,
        locks=["printer"],
        lock_wait=0,
        **({} if policy == "allow" else {"unique_on": "name"}),
    )
    def task(self, name, gate, calls_itself=False):
        if calls_itself:
            self.apply_async([name], {"gate": gate}, task_id=f"after {gate}")
            journal.work("body", gate=gate)
        return name

    return task


TASKS = {policy: define(policy) for policy in ("join", "wait", "allow")}


def test_a_call_made_after_the_result_was_read_runs(celery_setup):
    for policy, task in TASKS.items():
        for name in ("the same job", "another job with that lock"):
            gate = f"{policy} {name}"
            task.delay("the same job", gate=gate).get(TIMEOUT)

            second = task.delay(name, gate=gate)
            wait_in_line(celery_setup, second)
            journal.open(gate)

            assert second.get(TIMEOUT) == name


def test_a_call_that_a_task_makes_of_itself_runs(celery_setup):
    for policy, task in TASKS.items():
        task.delay("loop", gate=policy, calls_itself=True)

        wait_in_line(celery_setup, second := task.AsyncResult(f"after {policy}"))
        journal.open(policy)

        assert second.get(TIMEOUT) == "loop"

"""With ``lock_wait=0``, a job does not fail for a run that has only to release its locks."""

import signal

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal, wait_until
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


@shared_task(base=SingletonTask, locks=["printer"], lock_wait=0)
def ignores_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    journal.work("body", gate="go")


def test_a_call_made_after_a_terminate_was_seen_runs(celery_setup):
    terminated = ignores_sigterm.delay()
    journal.wait_started("body")
    celery_setup.worker.catch_up()
    terminated.revoke(terminate=True)
    wait_until(terminated.ready, "the job to show as revoked")

    second = TASKS["join"].delay("another job with that lock", gate="go")
    wait_in_line(celery_setup, second)
    journal.open("go")

    assert second.get(TIMEOUT) == "another job with that lock"

"""``spans_workflow``: a job keeps its identity and its locks until its workflow has ended."""

import time

import pytest
from celery import chain, chord, group, shared_task

from celery_singleton_lock import ConfigurationError, Lock, SingletonTask, hold
from celery_singleton_lock.worker.pool import workflows
from tests.support import TIMEOUT, journal, short_lease, wait_until
from tests.support.command_line import cli
from tests.support.deliveries import wait_in_line, wait_until_settled

pytestmark = pytest.mark.worker(concurrency=4)

SPANS = {"base": SingletonTask, "bind": True, "spans_workflow": True, "max_hold": 600}
CUSTOMER = ["customer:{customer}"]


@shared_task
def step(label, gate=None, fails=False):
    journal.work(label, gate=gate)
    if fails:
        raise ValueError(label)
    return label


@shared_task(base=SingletonTask, locks=CUSTOMER, on_duplicate="allow")
def locked_step(customer, gate=None):
    journal.work("locked", gate=gate, seconds=0.05)


@shared_task(base=SingletonTask, locks=["a:{customer}", *CUSTOMER], on_duplicate="allow")
def two_locks(customer, label):
    journal.work(label)


@shared_task
def holding_step(customer):
    with hold(f"customer:{customer}", wait=TIMEOUT):
        journal.work("locked", seconds=0.05)


@shared_task(bind=True)
def hands_on(self, customer):
    return self.replace(locked_step.si(customer))


@shared_task(**SPANS, locks=CUSTOMER)
def etl(self, customer, night, fails=None):
    steps = [step.si(f"{s}{night}", "go" if s == "T" else None, s == fails) for s in "ETL"]
    return self.replace(chain(steps))


@shared_task(**SPANS, locks=CUSTOMER)
def fans_out(self, customer, fails=False):
    header = [locked_step.si(customer) for _ in range(3)] + [
        holding_step.si(customer),
        hands_on.si(customer),
    ]
    header.append(step.si("part", "go", fails))
    return self.replace(chord(header, hands_on.si(customer)) | two_locks.si(customer, "last"))


@shared_task(**SPANS, locks=[Lock(CUSTOMER[0], shared=True)])
def reads_then_writes(self, customer):
    return self.replace(locked_step.si(customer))


@shared_task(**SPANS | {"max_hold": 1}, locks=CUSTOMER)
def goes_nowhere(self, customer):
    return self.replace(step.si("never").set(queue="nobody"))


@shared_task(**SPANS)
def loops(self):
    return self.replace(loops.si())


@shared_task(**SPANS, locks=CUSTOMER)
def two_groups(self, customer, between):
    first, last = group(step.si("a"), step.si("b")), group(step.si("c"), step.si("d", "go"))
    return self.replace(chain(first, step.si("between"), last) if between else first | last)


def labels():
    return [run.label for run in journal.runs()]


def test_two_chains_run_one_after_the_other_and_a_duplicate_gets_the_result(celery_setup):
    first = etl.delay(7, 1)
    journal.wait_started("T1")
    duplicate, follower = etl.delay(7, 1), etl.apply_async([7, 1], task_id="follower")
    second = etl.delay(7, 2)
    wait_in_line(celery_setup, follower, second)
    assert "held by its workflow" in str(etl.lock_status(7, 1))
    journal.open("go")

    assert [each.get(TIMEOUT) for each in (first, duplicate, follower, second)] == [
        *["L1"] * 3,
        "L2",
    ]
    assert labels() == ["E1", "T1", "L1", "E2", "T2", "L2"]


@pytest.mark.parametrize("fails", ["E", "L", None])
def test_its_end_frees_the_lock_and_is_not_joined(celery_setup, redis_server, fails):
    journal.open("go")
    for _ in range(5):
        result = etl.delay(7, 1, fails)
        assert not result.joined
        assert isinstance(result.get(TIMEOUT, propagate=False), ValueError if fails else str)

    wait_until_settled(redis_server)
    assert labels().count("E1") == 5


def test_steps_pass_their_own_workflows_lock_and_exclude_each_other(celery_setup):
    result = fans_out.delay(7)
    journal.wait_started("part")
    outsider = two_locks.delay(7, "outsider")  # It keeps a lock that the last step needs.
    wait_in_line(celery_setup, outsider)
    journal.wait_ended("locked", count=5)
    journal.open("go")

    result.get(TIMEOUT), outsider.get(TIMEOUT)
    assert (len(journal.runs("locked")), journal.max_overlap("locked")) == (6, 1)
    assert labels()[-2:] == ["last", "outsider"]


def test_a_chord_whose_part_fails_frees_the_lock(celery_setup, redis_server):
    journal.open("go")
    fans_out.delay(7, True)

    journal.wait_ended("locked", count=5)
    wait_until_settled(redis_server)
    assert "last" not in labels()


def test_a_step_still_waits_for_others_who_share_its_hosts_lock(celery_setup):
    with hold(Lock("customer:7", shared=True)):
        result = reads_then_writes.delay(7)
        wait_in_line(celery_setup, result)
        assert labels() == []

    result.get(TIMEOUT)


def test_a_revoked_step_frees_the_lock(celery_setup, redis_server):
    result = etl.delay(7, 1)
    (running,) = journal.wait_started("T1")
    celery_setup.app.control.revoke(running.task_id, terminate=True)

    wait_until_settled(redis_server)
    assert etl.delay(7, 1).id != result.id


@pytest.mark.leaves_keys
@short_lease
def test_a_workflows_callback_is_not_stranded_with_a_dead_worker(celery_setup, redis_server):
    callback = celery_setup.app.send_task(workflows.TASKS[0], kwargs={"run": {}}, countdown=600)
    celery_setup.wait_for_log(f"{callback.id}] received")
    celery_setup.worker.kill()

    celery_setup.start_worker().wait_for_log(f"{callback.id}] received")


def test_max_hold_bounds_a_workflow_that_never_ends(celery_setup):
    called_at = time.monotonic()
    goes_nowhere.delay(7)
    wait_until(lambda: celery_setup.queued("nobody"), "the workflow to be sent")

    assert locked_step.delay(7).get(TIMEOUT) is None
    assert journal.runs("locked")[0].start - called_at >= goes_nowhere.max_hold - 0.01


def test_a_job_that_is_a_step_of_its_own_workflow_fails_instead_of_waiting(celery_setup):
    with pytest.raises(ConfigurationError, match="its own workflow"):
        loops.delay().get(TIMEOUT)


@pytest.mark.parametrize("between", [False, True])
def test_a_group_at_the_end_keeps_the_lock_until_all_of_it_has_ended(celery_setup, between):
    result = two_groups.delay(7, between)
    journal.wait_started("d"), journal.wait_ended("c")
    outsider = locked_step.delay(7)
    wait_in_line(celery_setup, outsider)
    assert two_groups.lock_status(7, between).jobs[0].workflow
    journal.open("go")

    assert result.get(TIMEOUT) == ["c", "d"]
    outsider.get(TIMEOUT)
    assert journal.runs("locked")[0].start > journal.runs("d")[0].end


def test_a_pause_of_its_lock_lets_a_workflow_finish(celery_setup):
    result = fans_out.delay(7)
    journal.wait_started("part")
    cli(celery_setup.app, "pause", "customer:7")
    journal.open("go")

    result.get(TIMEOUT)
    cli(celery_setup.app, "resume", "customer:7")

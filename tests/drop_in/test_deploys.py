"""A crash, a move to the drop-ins and a rollback, each while calls keep coming."""

import itertools

import pytest

from harness import wait_until
from tests.drop_in.fleet import running_fleet
from tests.drop_in.tasks import LIBRARIES, SIDES
from tests.support import LONG_TTL, TIMEOUT, TTL, journal, need

NAMES = [f"{library}.plain" for library in LIBRARIES]


@pytest.fixture
def fleet(request):
    need("redis-server", "valkey-server")
    with running_fleet(getattr(request, "param", LONG_TTL)) as fleet:
        request.node.launcher = fleet.launcher  # for the failure report
        yield fleet


@pytest.mark.parametrize("fleet", [TTL], indirect=True)
def test_a_killed_workers_jobs_can_be_called_again_after_a_lease(fleet):
    worker = fleet.start_worker("new", concurrency=4)
    jobs = {f"{name} {side}": (name, side) for name in NAMES for side in SIDES}
    lost = [fleet.call(side, name, job, "new", gate="never") for job, (name, side) in jobs.items()]
    journal.wait_started(count=4)

    worker.kill()
    fleet.start_worker("new")

    assert {type(each.get(TIMEOUT, propagate=False)).__name__ for each in lost} == {"JobLost"}
    for job, (name, side) in jobs.items():
        fleet.wait_for_no_key(name, job)
        assert fleet.call(side, name, job, "new").get(TIMEOUT) == job


def test_no_call_is_dropped_and_none_overlaps_in_a_move_and_a_rollback(fleet):
    accepted, numbers = {name: [] for name in NAMES}, itertools.count()

    def call_from_each_side():
        for side, name in itertools.product(SIDES, NAMES):
            result = wait_until(lambda s=side, n=name: fleet.call(s, n, n, "celery"), "a free key")
            accepted[name].append(result)

    worker = fleet.start_worker("old", "celery")
    for side in ("new", "old"):
        call_from_each_side()
        # The leaving worker is in the middle of these jobs when the next one starts.
        gate = f"gate{next(numbers)}"
        for name in NAMES:
            fleet.wait_for_no_key(name, name)
            accepted[name].append(fleet.call(side, name, name, "celery", gate=gate))
            journal.wait_started(name, len(accepted[name]))
        leaving, worker = worker, fleet.start_worker(side, "celery")
        leaving.signal(15)
        assert not any(fleet.call(each, name, name, "celery") for each in SIDES for name in NAMES)
        journal.open(gate)
        wait_until(lambda w=leaving: not w.alive, "the worker to stop")
    call_from_each_side()

    for name, results in accepted.items():
        assert [each.get(TIMEOUT) for each in results] == [name] * 8
        assert [run.task_id for run in journal.runs(name)] == [each.id for each in results]
        assert journal.max_overlap(name) == 1
        fleet.wait_for_no_key(name, name)
    assert {run.details["side"] for run in journal.runs()} == set(SIDES)


def test_unlock_before_run_accepts_a_call_during_the_run_and_runs_it_afterwards(fleet):
    name = "once.early"
    fleet.start_worker("new")
    fleet.call("old", name, "job", "new", gate="first")
    journal.wait_started()

    second = fleet.call("old", name, "job", "new")
    fleet.wait_for_status(name, "job", "running", "waiting")
    assert [fleet.call(side, name, "job", "new") for side in SIDES] == [None, None]
    journal.open("first")

    assert second.get(TIMEOUT) == "job"
    assert (journal.max_overlap(), fleet.has_key(name, "job")) == (1, False)

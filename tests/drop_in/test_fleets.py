"""The real packages and the drop-ins on real workers, alone and mixed.

A case that runs with an old caller and an old worker shows what the real package does.
"""

import itertools

import pytest
from celery import chain, chord
from celery.exceptions import TimeLimitExceeded

from harness import Journal, wait_until
from tests.drop_in.fleet import running_fleet
from tests.drop_in.tasks import LIBRARIES, SIDES, app_context
from tests.support import LONG_TTL, TIMEOUT, journal, need

any_caller = pytest.mark.parametrize("caller", SIDES)
any_worker = pytest.mark.parametrize("worker", SIDES)

_numbers = itertools.count()


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    need("redis-server", "valkey-server")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(Journal.VARIABLE, str(tmp_path_factory.mktemp("journal")))
        with running_fleet(LONG_TTL) as fleet:
            for worker in [fleet.start_worker(side, wait=False) for side in SIDES]:
                worker.wait_ready()
            yield fleet


@pytest.fixture(params=LIBRARIES)
def library(request):
    return request.param


@pytest.fixture
def job():
    """A job that no other test has. It is also the name of a gate."""
    return f"job{next(_numbers)}"


@pytest.fixture
def fleet(shared_fleet, job, request, monkeypatch):
    monkeypatch.setenv(Journal.VARIABLE, shared_fleet.journal_directory)
    request.node.launcher = shared_fleet.launcher  # for the failure report
    shared_fleet.apps["new"].set_current()
    yield shared_fleet
    journal.open(job)


@any_caller
@any_worker
@pytest.mark.parametrize("then", ["return", "fail"])
def test_a_job_refuses_every_caller_until_it_has_ended(fleet, library, job, caller, worker, then):
    name = f"{library}.plain"
    first = fleet.call(caller, name, job, worker, gate=job, then=then)
    (run,) = journal.wait_started(job)

    assert run.details["side"] == worker
    assert [fleet.call(side, name, job, on) for side in SIDES for on in SIDES] == [None] * 4

    journal.open(job)
    first.get(TIMEOUT, propagate=False)
    assert first.state == ("FAILURE" if then == "fail" else "SUCCESS")
    for side, on in itertools.product(SIDES, SIDES):
        fleet.wait_for_no_key(name, job)
        assert fleet.call(side, name, job, on).get(TIMEOUT) == job
    assert (len(journal.runs(job)), journal.max_overlap(job)) == (5, 1)


@any_caller
@any_worker
def test_two_tasks_with_one_key_are_one_job(fleet, library, job, caller, worker):
    fleet.call(caller, f"{library}.left", job, worker, gate=job)

    assert [fleet.call(side, f"{library}.right", job, worker) for side in SIDES] == [None, None]
    journal.open(job)
    fleet.wait_for_no_key(f"{library}.right", job)


@any_worker
def test_a_hook_that_does_not_call_super_keeps_the_key(fleet, library, job, worker):
    name = f"{library}.quiet"
    fleet.call(worker, name, job, worker).get(TIMEOUT)
    fleet.wait_for_timeout_back(name, job)

    assert fleet.call(worker, name, job, worker) is None


@any_caller
@any_worker
def test_a_retry_keeps_the_key_and_runs(fleet, library, job, caller, worker):
    # With raise_on_duplicate, a retry would end a prefork worker that has the real package.
    name = "once.plain" if library == "once" else "singleton.joins"
    result = fleet.call(caller, name, job, worker, retry_as=[job, job])

    if (library, worker) == ("singleton", "old"):  # It takes the retry for a duplicate.
        wait_until(lambda: result.state == "RETRY")
        assert (len(journal.runs(job)), fleet.has_key(name, job)) == (1, True)
    else:
        assert result.get(TIMEOUT) == job
        assert [run.retries for run in journal.runs(job)] == [0, 1, 2]
        fleet.wait_for_no_key(name, job)


def test_retries_with_other_arguments_leave_no_key(fleet, library, job):
    name, jobs = f"{library}.plain", [job, f"{job}b", f"{job}c"]

    assert fleet.call("new", name, job, "new", retry_as=jobs[1:]).get(TIMEOUT) == jobs[-1]
    for each in jobs:
        fleet.wait_for_no_key(name, each)


@any_caller
@any_worker
def test_a_chain_and_a_chord_get_their_values(fleet, library, job, caller, worker):
    task, app = fleet.apps[caller].tasks[f"{library}.plain"], fleet.apps[caller]

    def step(suffix):
        return task.si(job + suffix).set(queue=worker)

    assert chain(step("a"), step("b"), app=app).delay().get(TIMEOUT) == f"{job}b"
    gather = task.s().set(queue=worker)
    assert chord([step("c"), step("d")], app=app)(gather).get(TIMEOUT) == [f"{job}c", f"{job}d"]
    for each in (*(job + suffix for suffix in "abcd"), [f"{job}c", f"{job}d"]):
        fleet.wait_for_no_key(task.name, each)


@any_worker
def test_a_key_has_its_timeout_by_the_time_that_a_retry_is_sent(fleet, library, job, worker):
    name = "once.plain" if library == "once" else "singleton.joins"
    fleet.call("old", name, job, worker, retries_first=True, gate=job)
    journal.wait_started(job)

    assert not -1 < fleet.seconds_left(name, job) <= LONG_TTL
    assert fleet.has_key(name, job)
    fleet.redis.delete("nobody")


@any_worker
def test_a_retry_is_a_duplicate_of_another_call_that_has_its_key(fleet, job, worker):
    name, other = "singleton.joins", f"{job}b"
    running = fleet.call("old", name, other, "old", gate=job)
    journal.wait_started(other)

    retried = fleet.call("old", name, job, worker, retry_as=[other])
    wait_until(lambda: retried.state == "RETRY")
    fleet.call("old", name, f"{job}c", worker).get(TIMEOUT)  # A retry would be ahead of this.

    assert (retried.state, len(journal.runs(other))) == ("RETRY", 1)
    assert fleet.redis.get(fleet.key(name, other)) == running.id


@any_worker
def test_a_job_that_came_by_send_task_runs_and_leaves_no_key(fleet, library, job, worker):
    name = f"{library}.plain"
    result = fleet.apps["old"].send_task(name, [job, {"gate": job}], queue=worker)
    journal.wait_started(job)

    assert fleet.has_key(name, job) == (worker == "new")
    journal.open(job)
    assert result.get(TIMEOUT) == job
    fleet.wait_for_no_key(name, job)


@any_worker
@pytest.mark.parametrize("kind", ["timeout", "quiet"])
@pytest.mark.parametrize("then", ["ignore", "reject", "replace"])
def test_the_key_stays_when_celery_calls_no_hook(fleet, library, job, worker, kind, then):
    name = f"{library}.{kind}"
    fleet.call(worker, name, job, worker, then=then)
    journal.wait_ended(f"{job} step" if then == "replace" else job)
    fleet.call(worker, name, f"{job}b", worker).get(TIMEOUT)  # The first job's end takes less.

    fleet.wait_for_timeout_back(name, job)
    assert [fleet.call(side, name, job, worker) for side in SIDES] == [None, None]


@any_caller
@any_worker
@pytest.mark.parametrize("name", ["once.backend", "once.context"])
def test_a_subclass_of_once_has_its_key_until_its_job_ends(fleet, job, caller, worker, name):
    with app_context():
        result = fleet.call(caller, name, job, worker, gate=job)
        journal.wait_started(job)
        assert fleet.call(caller, name, job, worker) is None
        assert (fleet.seconds_left(name, job) <= LONG_TTL) == (worker == "new")

        journal.open(job)
        assert result.get(TIMEOUT) == job
        fleet.wait_for_no_key(name, job)


@any_worker
def test_unlock_before_run_lets_every_call_run_beside_a_started_job(fleet, job, worker):
    for count in (1, 2, 3):
        assert fleet.call(worker, "once.early", job, worker, gate=job)
        journal.wait_started(job, count, timeout=10)

    assert not fleet.has_key("once.early", job)


@any_worker
def test_under_unlock_before_run_a_body_can_wait_for_its_own_job(fleet, job, worker):
    assert fleet.call(worker, "once.early", job, worker, then="call again").get(10) == job


def test_a_child_that_dies_leaves_no_key(fleet, job):
    """All die at once, because Celery may take five seconds to notice a death.

    The worker is a new one. Celery takes the death of a child that has survived a terminate, as in
    another test, for a terminate of the job that it has by then.
    """
    fleet.start_worker("new", job)
    calls = [("old", "once.plain"), ("old", "once.late"), ("new", "singleton.late")]
    for caller, name in calls:
        fleet.call(caller, name, job, job, gate=job, then="die")
    journal.wait_started(job, 3)

    journal.open(job)

    for _, name in calls:
        fleet.wait_for_no_key(name, job)


def test_a_hard_time_limit_leaves_the_key_for_a_lease_at_most(fleet, library, job):
    name = f"{library}.late"
    result = fleet.call("new", name, job, "new", {"time_limit": 0.2}, gate=job)

    assert isinstance(result.get(TIMEOUT, propagate=False), TimeLimitExceeded)
    wait_until(lambda: -1 != fleet.seconds_left(name, job) <= LONG_TTL, "the key to be on a lease")


def test_a_call_that_expires_deletes_its_own_key_and_no_other(fleet, library, job):
    name, other = f"{library}.plain", f"{job}b"
    fleet.call("old", name, job, "old", gate=job)
    fleet.apps["old"].send_task(name, [job], queue="new", expires=-1)
    fleet.call("new", name, other, "new", {"expires": -1})

    fleet.wait_for_no_key(name, other)  # The worker deals with the two in their order.
    assert fleet.has_key(name, job)
    assert journal.runs(other) == []


@pytest.mark.parametrize("kind", ["plain", "late"])
def test_a_terminated_job_keeps_its_key_until_its_body_has_stopped(fleet, library, job, kind):
    name = f"{library}.{kind}"
    stubborn = fleet.call("new", name, job, "new", gate=job, ignores_sigterm=True)
    journal.wait_started(job)

    stubborn.revoke(terminate=True)

    wait_until(
        lambda: stubborn.state == "REVOKED" and 0 < fleet.seconds_left(name, job) <= LONG_TTL
    )
    assert fleet.call("old", name, job, "old") is None
    journal.open(job)
    fleet.wait_for_no_key(name, job)


def test_a_key_that_the_worker_would_spell_differently_is_deleted(fleet, library, job):
    """JSON turns a tuple into a list, and numbers that are a dict's keys into text."""
    name, value = f"{library}.plain", {2: (job,), 10: ()}
    fleet.call("new", name, value, "new").get(TIMEOUT)

    fleet.wait_for_no_key(name, value)

"""A crash, a move to the drop-ins, a rollback, an outage, and a RabbitMQ broker."""

import itertools
import signal
import uuid

import pytest

from harness import Proxy, wait_until
from harness.ports import HOST
from tests.drop_in.fleet import running_fleet
from tests.drop_in.tasks import LIBRARIES, SIDES
from tests.support import LONG_TTL, TIMEOUT, TTL, journal, need
from tests.support.rabbitmq import shared_rabbitmq  # noqa: F401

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
        leaving.signal(signal.SIGTERM)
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


def test_a_key_that_cannot_be_reached_as_its_job_ends_is_deleted_later(fleet):
    name = "singleton.plain"
    with Proxy(fleet.port) as proxy:
        fleet.start_worker("new", settings={"singleton_backend_url": proxy.url})
        result = fleet.call("new", name, "job", "new", gate="end")
        journal.wait_started()

        proxy.refuse()
        journal.open("end")
        fleet.wait_for_status(name, "job")
        assert fleet.has_key(name, "job")
        proxy.heal()

        fleet.wait_for_no_key(name, "job")
        assert result.get(TIMEOUT) == "job"


@pytest.fixture
def rabbit_fleet(request, shared_rabbitmq):  # noqa: F811
    """Its only Redis is the one in the other libraries' settings."""
    with shared_rabbitmq.use() as port:
        settings = {
            "broker_url": f"amqp://guest:guest@{HOST}:{port}//",
            "result_backend": None,
            "control_exchange": uuid.uuid4().hex,
        }
        with running_fleet(LONG_TTL, **settings) as fleet:
            request.node.launcher = fleet.launcher
            yield fleet


def test_on_rabbitmq_with_the_locks_on_the_other_librarys_redis(rabbit_fleet):
    fleet, queues = rabbit_fleet, {side: uuid.uuid4().hex for side in SIDES}
    for worker in [fleet.start_worker(side, queues[side], wait=False) for side in SIDES]:
        worker.wait_ready()
    for name, caller, worker in itertools.product(NAMES, SIDES, SIDES):
        job = f"{name} {caller} {worker}"
        assert fleet.call(caller, name, job, queues[worker], gate=job)
        assert not any(fleet.call(side, name, job, queues[side]) for side in SIDES)
        journal.open(job)
        fleet.wait_for_no_key(name, job)
        assert [run.details["side"] for run in journal.runs(job)] == [worker]

    # With expires, a running job's message gets a copy in the holding queue at once. That copy
    # waits, but a call under unlock_before_run is no duplicate of it.
    name, queue = "once.early", queues["new"]
    fleet.call("new", name, "early", queue, {"expires": 600}, gate="early")
    journal.wait_started("early")
    wait_until(lambda: fleet.redis.keys("*:line:job:*"), "the copy to wait")
    assert fleet.call("new", name, "early", queue)
    fleet.wait_for_status(name, "early", "running", "waiting")
    assert not any(fleet.call(side, name, "early", queue) for side in SIDES)
    journal.open("early")
    assert len(journal.wait_ended("early", 2)) == 2
    assert (journal.max_overlap("early"), fleet.has_key(name, "early")) == (1, False)

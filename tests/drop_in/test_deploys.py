"""A crash, a move to the drop-ins, a rollback, an outage, and a RabbitMQ broker."""

import itertools
import os
import signal
import uuid

import pytest

from harness import Proxy, wait_until
from harness.ports import HOST
from tests.drop_in.fleet import running_fleet
from tests.drop_in.tasks import LIBRARIES, SIDES
from tests.support import LONG_TTL, TIMEOUT, journal, need
from tests.support.rabbitmq import shared_rabbitmq  # noqa: F401

NAMES = [f"{library}.plain" for library in LIBRARIES]


@pytest.fixture
def fleet(request):
    need("redis-server", "valkey-server")
    with running_fleet(getattr(request, "param", LONG_TTL)) as fleet:
        request.node.launcher = fleet.launcher  # for the failure report
        yield fleet


short_lease = pytest.mark.parametrize("fleet", [1], indirect=True)


def wait_for_renewal(fleet, keys):
    """Until each of the keys expires later than it does now."""
    ends = {key: fleet.redis.pexpiretime(key) for key in keys}
    assert min(ends.values()) > 0

    def not_renewed():
        return [key for key, end in ends.items() if fleet.redis.pexpiretime(key) <= end]

    wait_until(lambda: not not_renewed(), lambda: f"the renewal of {not_renewed()}", interval=0.1)


@short_lease
def test_a_killed_workers_keys_lapse_unless_their_messages_come_back(fleet):
    worker = fleet.start_worker("new", concurrency=6)
    jobs = {f"{name} {side}": (name, side) for name in NAMES for side in SIDES}
    late = [f"{library}.late" for library in LIBRARIES]
    for job, (name, side) in (jobs | {name: (name, "new") for name in late}).items():
        fleet.call(side, name, job, "new", gate="never")
    journal.wait_started(count=6)
    wait_until(lambda: fleet.redis.hlen("unacked") == 2, "the others to be acknowledged")

    worker.kill()

    for job, (name, side) in jobs.items():
        fleet.wait_for_no_key(name, job)
        assert fleet.call(side, name, job, "new")
    assert [fleet.call(side, name, name, "new") for side in SIDES for name in late] == [None] * 4
    fleet.redis.delete("unacked", "unacked_index")  # the two messages that would come back


# A key's first renewal comes after its timeout of 1 s, and over 2 s before it would lapse.
@pytest.mark.parametrize("fleet", [4.5], indirect=True)
def test_a_job_keeps_its_key_past_its_timeout_unless_it_releases_it(fleet, tmp_path):
    # A prefork child that holds the GIL cannot renew, and its main process has to. A body that
    # does not yield stops every greenlet, and a real thread has to.
    os.mkfifo(pipe := tmp_path / "pipe")
    holds_gil, spins = {"holds_gil_at": str(pipe)}, {"spins_until": str(tmp_path / "end")}
    plans = {"prefork": holds_gil, "threads": {}, "gevent": spins, "eventlet": spins}
    workers = [
        fleet.start_worker("new", pool, pool=pool, concurrency=4, wait=False) for pool in plans
    ]
    for worker in workers:
        worker.wait_ready()
    for pool, name in itertools.product(plans, NAMES):
        fleet.call("old", name, f"frees {pool}", pool, gate="end", releases=True)
    journal.wait_started(count=8)
    for pool in plans:
        fleet.call("old", "once.plain", pool, pool, {"once": {"timeout": 1}}, gate="end")
    journal.wait_started(count=12)
    fleet.apps["old"].conf.singleton_lock_expiry = 1
    for pool, plan in plans.items():
        fleet.call("old", "singleton.plain", pool, pool, gate="end", **plan)
    journal.wait_started(count=16)

    wait_for_renewal(fleet, [fleet.key(name, pool) for name in NAMES for pool in plans])

    calls = itertools.product(SIDES, NAMES, plans)
    assert [each for each in calls if fleet.call(*each, "nobody")] == []
    assert not any(fleet.has_key(name, f"frees {pool}") for name in NAMES for pool in plans)
    (tmp_path / "end").touch()
    journal.open("end")
    with pipe.open("r+b", buffering=0):
        assert len(journal.wait_ended(count=16)) == 16


@short_lease
def test_a_body_that_is_cut_off_from_redis_goes_on_and_takes_its_key_back(fleet):
    name = "singleton.plain"
    with Proxy(fleet.port) as proxy:
        settings = {"singleton_backend_url": proxy.url}
        worker = fleet.start_worker("new", pool="threads", settings=settings)
        results = [fleet.call("new", name, job, "new", gate="end") for job in ("back", "lost")]
        journal.wait_started(count=2)

        proxy.refuse()
        fleet.wait_for_no_key(name, "back")
        fleet.wait_for_no_key(name, "lost")
        later = fleet.call("old", name, "lost", "old")
        proxy.heal()

        wait_until(lambda: fleet.has_key(name, "back"), "the key to be set again")
        journal.open("end")
        assert [each.get(TIMEOUT) for each in results] == ["back", "lost"]
        wait_until(lambda: worker.logs().count("succeeded in") == 2, "the hooks to have run")
        assert not fleet.has_key(name, "back")
        assert fleet.seconds_left(name, "lost") == -1
        assert fleet.redis.get(fleet.key(name, "lost")) == later.id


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
    wait_until(lambda: sum(each.alive for each in fleet.launcher.workers) == 1, "two to stop")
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
        worker = fleet.start_worker("new", settings={"singleton_backend_url": proxy.url})
        result = fleet.call("new", name, "job", "new", gate="end")
        journal.wait_started()

        proxy.refuse()
        journal.open("end")
        wait_until(lambda: "succeeded in" in worker.logs(), "the hook to have run")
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


def test_on_rabbitmq_with_the_other_librarys_redis_alone(rabbit_fleet):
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

"""A key that the scripts cannot read holds up the jobs that need it, and nothing else."""

import time

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonError, SingletonTask, hold
from tests.store import LONG_TIMEOUTS
from tests.support import TIMEOUT, journal, wait_until
from tests.support.leaks import library_keys
from tests.support.lines import LONG_TTL, in_line
from tests.support.records import logged

pytestmark = [pytest.mark.settings(singleton_lock_ttl=LONG_TTL), pytest.mark.worker(concurrency=2)]

PREFIX = "{singleton}:1:"
#: Short enough to wait out, and long enough for a heartbeat to be late on a busy machine.
LEASE = 4
DAMAGES = {
    "wrong type": lambda client, key: client.set(key, "text"),
    "no JSON": lambda client, key: client.hset(key, "state", "{"),
    "wrong shape": lambda client, key: client.hset(key, "state", '{"taken": 7, "ends": "soon"}'),
}
each_damage = pytest.mark.parametrize("damage", DAMAGES)


@shared_task(base=SingletonTask, locks=["account:{account}"])
def charge(account, number=0, gate=None):
    journal.work(account, gate=gate)
    return account


@shared_task(base=SingletonTask)
def report(name):
    journal.work(name)
    return name


@pytest.fixture
def records(request, redis_server, caplog):
    """Gives the records with an action: the caller's, and those of the workers if there are any."""

    def records(action):
        has_workers = "celery_setup" in request.fixturenames
        workers = request.getfixturevalue("celery_setup").records(action) if has_workers else []
        # A thread that an earlier test has left can warn of that test's server.
        own = [each for each in logged(caplog, action) if f":{redis_server.port} " in each.message]
        return own + workers

    return records


def assert_reported(kinds, records):
    """A key's name can hold a task's arguments, so the log has only its kind."""
    wait_until(lambda: records("bad_key") or records("unavailable"), "a report")
    assert records("unavailable") == []
    wait_until(
        lambda: {record.kind for record in records("bad_key")} == kinds,
        lambda: f"reports of {kinds}, not {records('bad_key')}",
    )
    assert "secret" not in str(records("bad_key"))


@pytest.mark.worker(count=0)
def test_bad_keys_delay_only_the_jobs_that_need_them(celery_setup, redis_server, records):
    client = redis_server.client
    delayed = {"secret job": report.delay("secret job")}
    (job_key,) = library_keys(client)
    bad_keys = {job_key: "wrong type"}
    for damage in DAMAGES:
        bad_keys[f"{PREFIX}lock:account:secret {damage}"] = damage
    for key, damage in bad_keys.items():
        DAMAGES[damage](client, key)
    delayed |= {f"secret {damage}": charge.delay(f"secret {damage}") for damage in DAMAGES}
    celery_setup.start_worker()

    healthy = [charge.delay(f"healthy {number % 3}", number) for number in range(30)]
    journal.wait_started("healthy 0")
    assert_reported({"job", "lock"}, records)
    assert [result.get(TIMEOUT) for result in healthy] == [f"healthy {n % 3}" for n in range(30)]
    assert [name for name in delayed if journal.runs(name)] == []

    client.delete(*bad_keys)
    assert [result.get(TIMEOUT) for result in delayed.values()] == list(delayed)


def test_a_bad_line_holds_up_no_other_line(celery_setup, redis_server, records):
    app, key = celery_setup.app, f"{PREFIX}line:lock:account:secret"
    with hold("account:healthy", app=app):
        with hold("account:secret", app=app):
            delayed = in_line(celery_setup, charge.delay("secret"))
            healthy = in_line(celery_setup, charge.delay("healthy"))
            redis_server.client.set(key, "text")
        assert_reported({"line"}, records)

    assert healthy.get(TIMEOUT) == "healthy"
    redis_server.client.delete(key)
    assert records("unavailable") == []
    assert delayed.get(TIMEOUT) == "secret"


@each_damage
@pytest.mark.leaves_keys
def test_a_caller_still_merges_and_locks_beside_a_bad_key(app, redis_server, damage, records):
    client = redis_server.client
    report.delay("secret")
    (job_key,) = library_keys(client)
    for key in (job_key, f"{PREFIX}lock:secret"):
        DAMAGES[damage](client, key)
    first = report.delay("healthy")

    assert not report.delay("secret").joined
    assert report.delay("healthy").id == first.id
    with pytest.raises(SingletonError), hold("secret", app=app, wait=0):
        pass
    with hold("healthy", app=app, wait=0) as lease:
        assert lease.held
    assert_reported({"job", "lock"}, records)


@pytest.mark.leaves_keys
@pytest.mark.settings(singleton_lock_ttl=LEASE, singleton_lock_options=LONG_TIMEOUTS)
@pytest.mark.worker(pool="threads", concurrency=4)
def test_a_bad_record_loses_no_other_lease_of_its_process(celery_setup, redis_server, records):
    accounts = [f"secret {damage}" for damage in DAMAGES]
    *_, healthy = (charge.delay(account, gate="go") for account in [*accounts, "healthy"])
    for account in [*accounts, "healthy"]:
        journal.wait_started(account)

    for account, damage in zip(accounts, DAMAGES.values(), strict=True):
        damage(redis_server.client, f"{PREFIX}lock:account:{account}")
    time.sleep(LEASE)  # A lease that was not renewed has lapsed by now.
    journal.open("go")

    assert healthy.get(TIMEOUT) == "healthy"
    assert healthy.id not in [record.task_id for record in records("lost")]
    assert_reported({"lock"}, records)

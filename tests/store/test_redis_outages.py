"""While Redis is down or full, no call is lost and no body runs without its lock."""

import threading
import time
from contextlib import suppress

import pytest
from celery import shared_task, signals

from celery_singleton_lock import LockUnavailable, SingletonTask, hold
from celery_singleton_lock.store import Unavailable, store_of
from tests.store import LONG_TIMEOUTS
from tests.support import TIMEOUT, journal, long_lease, short_lease, wait_until
from tests.support.deliveries import wait_in_line
from tests.support.leaks import library_keys
from tests.support.records import logged

pytestmark = long_lease


@shared_task(base=SingletonTask, max_retries=0)
def job(name="job", gate=None):
    journal.work(name, gate=gate)
    return name


@shared_task(base=SingletonTask, max_retries=0, locks=["ledger"])
def post(name="job", gate=None):
    journal.work(name, gate=gate)
    return name


@signals.task_prerun.connect
def pause_before_the_locks(task, **_):
    if task.name == f"{__name__}.pausing":
        journal.work("delivered", gate="start")


@shared_task(base=SingletonTask, ignore_result=True)
def pausing():
    journal.work("job")


# At the call


@pytest.mark.core
@pytest.mark.worker(count=0)
def test_calls_made_while_redis_is_down_are_published_and_run_in_turn(celery_setup, lock_proxy):
    lock_proxy.refuse()
    results = [job.delay(gate="go") for _ in range(3)]
    assert [result.joined for result in results] == [False] * 3
    assert len(celery_setup.queued()) == 3

    lock_proxy.heal()
    celery_setup.start_worker()
    celery_setup.wait_for_record("waiting", count=2)
    journal.open("go")

    assert [result.get(TIMEOUT) for result in results] == ["job"] * 3
    assert journal.max_overlap() == 1


@pytest.mark.leaves_keys
@pytest.mark.worker(count=0)
@pytest.mark.settings(singleton_lock_ttl=None)
def test_a_silent_redis_stalls_one_call_and_not_each(celery_setup, lock_proxy, caplog):
    job.delay("connects")
    lock_proxy.blackhole()

    started = time.monotonic()
    for number in range(30):
        job.delay(number)

    assert time.monotonic() - started < 10  # with a timeout for each, a minute
    assert len(celery_setup.queued()) == 31
    warnings = [record.message for record in logged(caplog, "unavailable")]
    assert sum(f":{lock_proxy.port}" in message for message in warnings) == 1


@pytest.mark.leaves_keys
def test_calls_merge_again_once_redis_is_back(app, lock_proxy):
    lock_proxy.refuse()
    assert job.delay().id != job.delay().id
    lock_proxy.heal()

    assert wait_until(lambda: job.delay().joined, "a call to join")


@short_lease
def test_a_direct_call_fails_rather_than_run_unlocked(app, lock_proxy):
    lock_proxy.refuse()

    with pytest.raises(LockUnavailable, match="Redis cannot be used"):
        job()
    assert journal.runs() == []


# At the worker


@pytest.mark.parametrize("fault", ["refuse", "blackhole"])
def test_jobs_wait_for_redis_and_then_run_once(celery_setup, lock_proxy, fault):
    getattr(lock_proxy, fault)()
    results = [job.delay("alone"), post.delay("first"), post.delay("second")]
    wait_in_line(celery_setup, *results)
    celery_setup.wait_for_record("unavailable")
    assert journal.runs() == []

    lock_proxy.heal()

    assert [result.get(TIMEOUT) for result in results] == ["alone", "first", "second"]
    assert sorted(run.label for run in journal.runs()) == ["alone", "first", "second"]


@pytest.mark.worker(count=0)
@short_lease
def test_a_worker_starts_while_redis_is_down(celery_setup, lock_server):
    lock_server.stop()
    celery_setup.start_worker()
    result = job.delay()
    wait_in_line(celery_setup, result)
    assert journal.runs() == []

    lock_server.start()

    assert result.get(TIMEOUT) == "job"


@pytest.mark.parametrize("pool", ["prefork", "gevent", "solo"])
@short_lease
def test_a_job_survives_the_loss_of_a_redis_that_is_also_the_broker(
    celery_setup, redis_server, pool
):
    pausing.delay()
    journal.wait_started("delivered")
    redis_server.stop()
    journal.open("start")
    celery_setup.wait_for_record("unavailable")
    assert journal.runs("job") == []

    redis_server.start()  # empty: the worker has the only copy

    assert [run.error for run in journal.wait_ended("job")] == [None]


def test_a_release_that_failed_is_tried_again(celery_setup, lock_proxy, lock_store):
    result = job.delay(gate="go")
    journal.wait_started()
    lock_proxy.refuse()
    journal.open("go")
    assert result.get(TIMEOUT) == "job"
    celery_setup.wait_for_record("unavailable")
    assert library_keys(lock_store.client)

    lock_proxy.heal()

    wait_until(lambda: not library_keys(lock_store.client), "the release")


# Out of memory


def test_a_full_redis_holds_jobs_back_and_the_log_says_why(celery_setup, lock_server, caplog):
    lock_server.client.config_set("maxmemory", 1)
    results = [job.delay("alone"), post.delay("in line")]
    wait_in_line(celery_setup, *results)

    assert journal.runs() == []
    assert "maxmemory" in str(logged(caplog, "unavailable"))
    # A job also waits if the worker has given up on a slow reply, before it has heard the cause.
    wait_until(lambda: "maxmemory" in str(celery_setup.records("unavailable")), "the cause")

    lock_server.client.config_set("maxmemory", 0)
    assert [result.get(TIMEOUT) for result in results] == ["alone", "in line"]


@pytest.mark.settings(singleton_lock_ttl=4, singleton_lock_options=LONG_TIMEOUTS)
def test_a_running_job_keeps_its_lock_on_a_full_redis(celery_setup, lock_server):
    result = post.delay(gate="go")
    journal.wait_started()
    lock_server.client.config_set("maxmemory", 1)
    time.sleep(4.2)  # A lease that was not renewed has lapsed by now.

    assert library_keys(lock_server.client)
    journal.open("go")
    assert result.get(TIMEOUT) == "job"


def test_a_lock_is_released_on_a_full_redis(celery_setup, lock_server):
    post.delay(gate="go")
    journal.wait_started()
    lock_server.client.config_set("maxmemory", 1)
    journal.open("go")

    wait_until(lambda: not library_keys(lock_server.client), "the release")


# Lost replies

REQUESTS = {
    "claim": lambda request: b'"policy":' in request and b'"token":' not in request,
    "acquire": lambda request: (
        b'"request":' in request and b'"reserve":' not in request and b'"outcome":' not in request
    ),
    "reserve": lambda request: b'"reserve":true' in request,
    "mark_closing": lambda request: b'{"token":' in request and b'"holder":' not in request,
    "release": lambda request: b'"outcome":' in request,
}
either_way = pytest.mark.parametrize("hang", [False, True], ids=["reset", "silence"])
quick_timeout = pytest.mark.settings(singleton_lock_options={"socket_timeout": 0.3})


def lose_reply(proxy, matches, hang):
    """Returns an event that is set as the proxy passes on the request whose reply it will lose.

    The proxy's own event waits for that reply, which never comes if the client times out first.
    """
    sent = threading.Event()

    def note(request):
        if is_match := matches(request):
            sent.set()
        return is_match

    proxy.drop_reply(note, hang=hang)
    return sent


def is_connected(app):
    with suppress(Unavailable):
        return store_of(app).pool.command("PING")


@either_way
@quick_timeout
@pytest.mark.worker(concurrency=2)
@pytest.mark.parametrize("task", [job, post], ids=["identity", "named lock"])
def test_a_lost_reply_never_makes_a_job_wait_on_itself(celery_setup, lock_proxy, task, hang):
    steps = [step for step in REQUESTS if task is post or step != "reserve"]
    # A call that times out while it connects is published without a claim.
    wait_until(lambda: is_connected(celery_setup.app), "the caller to connect")
    for step in steps:
        lost = lose_reply(lock_proxy, REQUESTS[step], hang)
        assert task.delay(step).get(TIMEOUT) == step
        assert lost.wait(TIMEOUT), step

    assert [run.label for run in journal.runs()] == steps


@either_way
@quick_timeout
def test_a_lost_reply_never_makes_hold_wait_on_itself(app, lock_proxy, hang, caplog):
    caplog.set_level("INFO")
    lost = lose_reply(lock_proxy, REQUESTS["acquire"], hang)

    with hold("ledger", wait=TIMEOUT) as lease:
        assert lost.is_set()
        assert lease.held
    assert logged(caplog, "waiting") == []


@either_way
@pytest.mark.settings(singleton_lock_ttl=10)
def test_a_lost_reply_to_a_heartbeat_costs_no_lease(app, lock_proxy, hang):
    with hold("ledger") as lease:
        lost = lose_reply(lock_proxy, lambda request: b'"leases":' in request, hang)
        deadline = lease.give_up_at
        assert lost.wait(TIMEOUT)
        wait_until(lambda: lease.ended or lease.give_up_at > deadline, "the next heartbeat")

        assert lease.held


@pytest.mark.settings(singleton_lock_ttl=4)
def test_a_shorter_lease_has_a_shorter_timeout_so_that_it_too_outlasts_a_lost_reply(app):
    address = store_of(app).server.address

    assert address.connection(address.locate()).socket_timeout == 1

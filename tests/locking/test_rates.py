"""``Lock(rate=...)`` and ``min_interval`` space the starts, on real workers."""

import asyncio
import time

import pytest
from celery import shared_task

from celery_singleton_lock import ConfigurationError, Lock, LockUnavailable, SingletonTask, hold
from tests.support import TIMEOUT, journal
from tests.support.command_line import cli, data
from tests.support.lines import in_line, wait_for_tickets
from tests.support.stories import values

HOURLY = Lock("hourly", rate="1/h")
#: A start may be 20 ms late without delaying the next one, which then follows it that much sooner.
FORGIVEN = 0.021


@shared_task(base=SingletonTask, on_duplicate="allow", locks=[Lock("api:{user}", rate="10/s")])
def fetch(user, gate=None):
    journal.work(user, gate=gate)


@shared_task(base=SingletonTask, on_duplicate="allow", locks=lambda: Lock("plan", rate="1/h"))
def by_plan():
    journal.work()


@shared_task(
    base=SingletonTask,
    on_duplicate="allow",
    locks=lambda: [Lock("api", rate="5/2s"), Lock("api", rate="3/day", burst=3)],
)
def within_two_limits():
    journal.work()


@shared_task(base=SingletonTask, on_duplicate="allow", locks=[HOURLY])
def hourly():
    return "ran"


@shared_task(base=SingletonTask, on_duplicate="wait", min_interval=0.6, unique_on=[])
def in_turn(number):
    journal.work(number)


@shared_task(base=SingletonTask, name="digest", bind=True, on_duplicate="rerun", min_interval=3600)
def digest(self):
    journal.work()
    if len(journal.runs()) == 1:
        raise self.retry(countdown=0)


def assert_spaced(runs, gap):
    """A fence is the time of its grant. A body may note its own start any time after that."""
    grants = sorted(run.fence / 1e6 for run in runs)
    for first, earlier in enumerate(grants):
        for steps, later in enumerate(grants[first:]):
            assert later - earlier > steps * gap - FORGIVEN


def scripts_run(client):
    return client.info("commandstats")["cmdstat_evalsha"]["calls"]


@pytest.mark.core
@pytest.mark.worker(count=2, concurrency=2)
def test_starts_are_spaced_across_workers_and_no_other_key_waits(celery_setup, lock_server):
    results = [fetch.delay("busy") for _ in range(30)]
    fetch.delay("quiet").get(TIMEOUT)
    values(results)

    runs = journal.runs("busy")
    assert_spaced(runs, 0.1)
    assert journal.runs("quiet")[0].start < runs[-1].start
    assert scripts_run(lock_server.client) < 10 * len(results)  # Nobody has polled.


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
@pytest.mark.worker(concurrency=1)
def test_jobs_that_waited_for_a_slot_do_not_start_in_a_bunch(celery_setup):
    with hold(Lock("api:a", rate="10/s")):
        results = [fetch.delay("a", gate="go") for _ in range(8)]
    journal.wait_started()
    time.sleep(0.8)  # Meanwhile their turns come.
    slot_freed = time.time()
    journal.open("go")
    values(results)

    later = journal.runs()[1:]
    assert all(run.fence / 1e6 > slot_freed for run in later)
    assert_spaced(later, 0.1)


@pytest.mark.leaves_keys
@pytest.mark.worker(concurrency=1)
def test_a_waiter_takes_no_slot_and_says_why_it_waits(celery_setup):
    by_plan.delay().get(TIMEOUT)
    waiting = in_line(celery_setup, by_plan.delay())
    fetch.delay("other").get(TIMEOUT)

    assert "waits for the lock's rate" in cli(celery_setup.app, "why", waiting.id).stdout
    (job,) = (job for job in data(celery_setup.app, "list")["jobs"] if job["state"] == "waiting")
    assert job["cause"] == "rate"
    assert 3500 < job["due_in"] <= 3600


def test_hold_and_direct_calls_share_the_rate(app):
    assert hourly() == "ran"
    with pytest.raises(LockUnavailable, match="rate"), hold(HOURLY, wait=0.1):
        pass


@pytest.mark.leaves_keys
def test_both_rates_that_a_locks_function_names_reach_the_worker(celery_setup):
    values([within_two_limits.delay() for _ in range(3)])
    in_line(celery_setup, within_two_limits.delay())

    assert len(journal.runs()) == 3
    assert_spaced(journal.runs(), 0.4)


def test_each_hold_is_a_start_even_within_another(app):
    lock = Lock("api", rate="20/s")

    async def once():
        async with hold(lock):
            pass

    async def several():
        await asyncio.gather(*(once() for _ in range(4)))

    started = time.monotonic()
    with hold(lock), hold(lock), hold(lock):
        assert time.monotonic() - started >= 0.1
    asyncio.run(several())
    assert time.monotonic() - started >= 0.3 - 0.02
    with hold("api"), pytest.raises(LockUnavailable, match="a lock of its own"), hold(lock):
        pass


def test_calls_that_take_turns_keep_their_order_and_their_distance(celery_setup):
    values([in_turn.delay(number) for number in range(3)])

    assert [run.label for run in journal.runs()] == [0, 1, 2]
    assert_spaced(journal.runs(), 0.6)


def test_only_ordinary_calls_wait_for_the_interval_and_release_ends_it(celery_setup, redis_server):
    digest.delay().get(TIMEOUT)  # With its retry.
    waiting = digest.delay()
    wait_for_tickets(redis_server.client, 1)
    assert digest.delay().id == waiting.id
    digest.apply_async(on_duplicate="wait").get(TIMEOUT)
    digest()
    assert "waits for the job's min_interval" in str(digest.lock_status())
    assert len(journal.runs()) == 4

    assert cli(celery_setup.app, "release", "digest").exit_code == 0
    waiting.get(TIMEOUT)
    assert journal.max_overlap() == 1


@pytest.mark.parametrize(
    ("rate", "gap"),
    [
        *(("10/s", 0.1), (" 30/M ", 2), ("0.5/h", 7200), ("4", 0.25), (0.5, 2), (1e-05, 1e5)),
        *(("100/minute", 0.6), ("10/sec", 0.1), ("10 / s", 0.1), ("1000/day", 86.4)),
        *(("5/10s", 2), ("5/1m", 12), ("5/1M", 12), ("2/Hour", 1800), ("7/WEEK", 86400)),
        *(("1/500ms", 0.5), ("1,000 requests per 15 minutes", 0.9), ("60 req/min", 1)),
    ],
)
def test_rates_are_written_as_in_celery_or_as_apis_state_them(rate, gap):
    assert Lock("a", rate=rate).rate.interval == pytest.approx(gap)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"burst": 5}, "burst needs a rate"),
        ({"limit": "10/s"}, 'use rate="10/s"'),
        *(({"rate": "1/s", "burst": each}, "burst must be") for each in (0, 1.5, True)),
        ({"rate": "1/h", "burst": 10**6}, "ten years"),
        *(
            ({"rate": each}, "rate must be")
            for each in (
                *(0, "", "0/s", "-1/s", "fast", "inf", "nan", True, "1e-12/h", "1e999/s", [1]),
                *("10/month", "5/0s", "0,5/s", "0,500/s", "10/s/s", "10/s, 100/m"),
            )
        ),
    ],
)
def test_nonsense_is_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        Lock("a", **options)

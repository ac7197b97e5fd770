"""``debounce`` on the task, and ``on_duplicate`` on one call."""

import time
from datetime import datetime

import pytest
from celery import shared_task

from celery_singleton_lock import ConfigurationError, DuplicateTask, SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.apps import make_app
from tests.support.deliveries import wait_in_line, wait_until_settled

pytestmark = pytest.mark.worker(concurrency=2)
DEBOUNCE = 1.5


@shared_task(base=SingletonTask, on_duplicate="latest", unique_on=[], debounce=DEBOUNCE)
def index(text):
    journal.work("index", text=text, at=time.time())


@shared_task(base=SingletonTask, on_duplicate="rerun", debounce=DEBOUNCE)
def recount():
    journal.work("recount", at=time.time())


@shared_task(base=SingletonTask, min_interval=600, bind=True)
def receipt(self, gate=None, retries=0):
    journal.work("receipt", gate=gate)
    if self.request.retries < retries:
        raise self.retry(countdown=0)
    return self.request.id


@pytest.mark.worker(count=0)
def test_latest_counts_from_the_last_call_and_rerun_from_the_first(celery_setup, redis_server):
    first_at = time.time()
    index.delay("a")
    first = recount.delay()
    time.sleep(DEBOUNCE / 3)
    last_at = time.time()
    index.delay("ab")
    assert recount.delay().id == first.id

    etas = (datetime.fromisoformat(each["headers"]["eta"]) for each in celery_setup.queued())
    _, recount_due, index_due = (eta.timestamp() for eta in etas)
    assert first_at + DEBOUNCE <= recount_due < last_at + DEBOUNCE <= index_due

    celery_setup.start_worker()
    wait_until_settled(redis_server)

    (indexed,), (recounted,) = journal.runs("index"), journal.runs("recount")
    assert indexed.details["text"] == "ab"
    assert indexed.details["at"] >= last_at + DEBOUNCE
    assert recounted.details["at"] >= first_at + DEBOUNCE


@pytest.mark.leaves_keys
@pytest.mark.worker(count=0)
def test_a_call_with_a_time_or_a_policy_of_its_own_is_not_debounced(celery_setup):
    index.apply_async(["now"], countdown=0)
    index.apply_async(["now"], on_duplicate="wait")
    index.delay("later")

    assert [bool(each["headers"]["eta"]) for each in celery_setup.queued()] == [False, False, True]


def test_one_call_overrides_the_policy_and_the_interval_but_never_overlaps(celery_setup):
    first = receipt.delay("go", 1)
    journal.wait_started()
    assert receipt.delay("go", 1).id == first.id
    with pytest.raises(DuplicateTask):
        receipt.apply_async(["go", 1], on_duplicate="Raise")
    again = receipt.apply_async(["go", 1], on_duplicate="wait")
    wait_in_line(celery_setup, again)
    journal.open("go")

    assert [first.get(TIMEOUT), again.get(TIMEOUT)] == [first.id, again.id]
    for policy in ("wait", "join"):  # Within the interval.
        later = receipt.s("go", 1).set(on_duplicate=policy).delay()
        assert later.get(TIMEOUT) == later.id
    assert receipt.delay("go", 1).id == first.id
    assert (len(journal.runs()), journal.max_overlap()) == (8, 1)


@shared_task(base=SingletonTask, on_duplicate="rerun", min_interval=600)
def seldom():
    journal.work("seldom")


@pytest.mark.leaves_keys
def test_an_override_does_not_join_a_run_that_waits_out_the_interval(celery_setup):
    seldom.delay().get(TIMEOUT)
    wait_in_line(celery_setup, seldom.delay())

    seldom.apply_async(on_duplicate="rerun").get(TIMEOUT)


def define(**options):
    app = make_app({"broker_url": "memory://", "task_always_eager": True})

    def job():
        return "ran"

    return app.task(job, base=SingletonTask, lazy=False, shared=False, **options)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"max_wait": 5}, '"latest" or "restart"'),
        ({"debounce": 5, "on_duplicate": "wait"}, '"rerun" or "latest"'),
        ({"debounce": "soon"}, "seconds"),
        ({"debounce": 5, "max_wait": 2, "on_duplicate": "latest"}, "make it the longer"),
        ({"debounse": 5}, "use debounce"),
        ({"rate": "10/s"}, "Lock"),
        ({"spans_workflow": True}, "needs max_hold"),
        ({"span_workflow": True}, "use spans_workflow"),
        ({"spans_workflow": True, "max_hold": 9, "on_duplicate": "restart"}, 'use "latest"'),
    ],
    ids=str,
)
def test_a_combination_that_makes_no_sense_says_what_to_use(options, advice):
    with pytest.raises(ConfigurationError, match=advice):
        define(**options)


@pytest.mark.parametrize(
    ("own", "asked", "advice"),
    [
        ("join", "allow", 'use "wait"'),
        ("allow", "wait", "no identity"),
        ("join", "now", "one of"),
        ("join", "restart", "not written to be stopped"),
    ],
)
def test_so_does_a_call(own, asked, advice):
    with pytest.raises(ConfigurationError, match=advice):
        define(on_duplicate=own).apply_async(on_duplicate=asked)
    assert define().apply_async(on_duplicate="wait").get() == "ran"

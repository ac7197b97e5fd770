"""What the library tells its five signals and its logger."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import shared_task
from celery.signals import worker_init

from celery_singleton_lock import LockLost, SingletonTask, hold, signals
from tests.support import TIMEOUT, journal, wait_until
from tests.support.lines import in_line

SIGNALS = ["lock_acquired", "lock_released", "lock_lost", "call_merged", "job_waiting"]
SECRET = "hunter2"


def note_signal(signal, sender, **fields):
    journal.work(signal.name, sender=sender and sender.name, **fields)


class NoteRecord(logging.Handler):
    def emit(self, record):
        journal.work("log", text=record.getMessage(), **vars(record) | {"args": None})


@worker_init.connect
def listen_in_workers(sender, **_):
    if __name__ in sender.app.conf.imports:
        for name in SIGNALS:
            getattr(signals, name).connect(note_signal)
        logger = logging.getLogger("celery_singleton_lock")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(NoteRecord())


@pytest.fixture(autouse=True)
def listen_here(caplog):
    caplog.set_level(logging.DEBUG, "celery_singleton_lock")
    logger, handler = logging.getLogger("celery_singleton_lock"), NoteRecord()
    logger.addHandler(handler)
    for name in SIGNALS:
        getattr(signals, name).connect(note_signal)
    yield
    logger.removeHandler(handler)
    for name in SIGNALS:
        getattr(signals, name).disconnect(note_signal)


@shared_task(base=SingletonTask, locks=["account:{account}"])
def sync(account, gate=None):
    journal.work(gate=gate)


@shared_task(base=SingletonTask, locks=["account:{account}"], max_hold=0.3)
def hung(account):
    journal.work(gate="never")


@shared_task(base=SingletonTask, on_duplicate="latest", unique_on=[], locks=["draft"])
def save(text):
    pass


def save_twice(text):
    """Returns the first call, which cannot start before the second has replaced it."""
    with hold("draft"):
        first = save.delay(text)
        save.delay(text)
    return first


@shared_task(base=SingletonTask)
def slow():
    journal.work(gate="go")


def heard(label, count=1, **match):
    """The fields of each such signal or log record, once there are ``count`` of them."""

    def found():
        return [run.details for run in journal.runs(label) if match.items() <= run.details.items()]

    wait_until(lambda: len(found()) >= count, f"{count} of {label} with {match}")
    return found()


@pytest.mark.core
def test_a_job_that_waits_and_runs_sends_waiting_acquired_and_released_once_each(celery_setup):
    with hold("account:7"):
        result = in_line(celery_setup, sync.delay(7, gate="go"))
        waiting_from = time.monotonic()
        time.sleep(0.1)
        waited = time.monotonic() - waiting_from
    (run,) = journal.wait_started("job")
    journal.open("go")

    who = {"sender": sync.name, "task_id": result.id}
    (released,) = heard("lock_released", **who)
    (acquired,) = heard("lock_acquired", **who)
    assert heard("job_waiting", **who) == [who | {"lock": "account:7"}]
    assert acquired["locks"] == released["locks"] == ["account:7"]
    assert waited <= acquired["waited"] < TIMEOUT
    assert journal.runs("job")[0].end - run.start <= released["held"] < TIMEOUT
    assert journal.runs("lock_lost") == []


def test_a_hold_sends_the_same_signals_with_no_sender(app):
    def take():
        with hold("b", wait=TIMEOUT):
            pass

    nobody = {"sender": None, "task_id": None}
    with ThreadPoolExecutor() as threads, hold("a", "b"):
        threads.submit(take)
        heard("job_waiting")
        assert heard("lock_acquired") == [nobody | {"locks": ["a", "b"], "waited": 0}]

    assert heard("job_waiting") == [nobody | {"lock": "b"}]
    assert len(heard("lock_released", **nobody, locks=["a", "b"])) == 1


def test_call_merged_names_the_call_and_the_job_that_took_it(celery_setup):
    running = sync.delay(7, gate="go")
    journal.wait_started("job")
    sync.delay(7, gate="go")
    follower = in_line(celery_setup, sync.apply_async((7, "go"), task_id="follower"))
    journal.open("go")
    follower.get(TIMEOUT)
    replaced = save_twice("text")

    assert heard("call_merged", 3) == [
        {"sender": sync.name, "task_id": None, "into": running.id},
        {"sender": sync.name, "task_id": "follower", "into": running.id},
        {"sender": save.name, "task_id": replaced.id, "into": None},
    ]
    assert heard("job_waiting", task_id="follower")[0]["lock"] is None


def test_lock_lost_says_why(celery_setup):
    result = hung.delay(7)
    with pytest.raises(LockLost):
        result.get(TIMEOUT)

    (lost,) = heard("lock_lost", sender=hung.name, task_id=result.id, locks=["account:7"])
    assert "max_hold" in lost["reason"]
    assert lost["held"] >= 0.3
    assert heard("log", action="lost")[0]["levelname"] == "ERROR"


def test_a_receiver_that_raises_does_not_disturb_the_lock(app):
    def broken(**_):
        raise RuntimeError("a bug in the metrics")

    for signal in (signals.lock_acquired, signals.lock_released):
        signal.connect(broken)
    try:
        sync(7)
    finally:
        for signal in (signals.lock_acquired, signals.lock_released):
            signal.disconnect(broken)

    assert [run.error for run in journal.runs("job")] == [None]


def test_a_run_that_stays_open_while_calls_merge_is_warned_of_at_doubling_counts(celery_setup):
    def warnings():
        return [record["text"] for record in heard("log", 0, action="stuck")]

    # The caller's lease decides when a run is old. The worker's is long, so no heartbeat is missed.
    celery_setup.configure(singleton_lock_ttl=1)
    running = slow.delay()
    (run,) = journal.wait_started("job")
    time.sleep(max(run.start + 1.1 - time.monotonic(), 0))  # only a run older than its lease
    for _ in range(9):
        slow.delay()
    assert warnings() == []
    for _ in range(30):
        slow.delay()

    first, second = warnings()
    assert f"{slow.name}[{running.id}]" in first
    assert ("10 calls" in first, "20 calls" in second) == (True, True)


def test_a_young_run_is_not_warned_of_however_many_calls_merge(celery_setup):
    sync.delay(7, gate="go")
    journal.wait_started("job")
    for _ in range(25):
        sync.delay(7, gate="go")

    assert len(heard("log", 25, action="merged")) == 25
    assert heard("log", 0, action="stuck") == []


def test_arguments_stay_out_of_the_librarys_log(celery_setup):
    sync.delay(SECRET, gate="go")
    journal.wait_started("job")
    sync.delay(SECRET, gate="go")
    lost = in_line(celery_setup, hung.delay(SECRET))
    save_twice(SECRET)
    journal.open("go")
    lost.get(TIMEOUT, propagate=False)
    sync(SECRET)
    heard("log", 2, action="merged")
    heard("log", action="released", task_id=lost.id)
    heard("log", action="lost")  # A thread of its own reports that.

    records = heard("log")
    assert {"acquired", "released", "waiting", "merged", "lost"} <= {r["action"] for r in records}
    assert [record for record in records if SECRET in str(record)] == []
    assert "'account:{account}'" in heard("log", action="waiting", task_id=lost.id)[0]["text"]

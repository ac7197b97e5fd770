"""The working tree takes over from what version 0.1.1 left in Redis.

``format_1.json`` holds the keys as its callers and workers wrote them, for the tasks of
``tasks.py``, the key "k" and a lease of 600 s. Messages that were yet to be delivered are in the
queue "parked". Later releases must read these samples: add new ones, and change none.
"""

import json
import re
import time
from pathlib import Path

import pytest

from celery_singleton_lock import LockUnavailable, hold
from tests.support import TIMEOUT, journal
from tests.upgrade.command_line import singleton
from tests.upgrade.tasks import TASKS

pytestmark = [pytest.mark.core, pytest.mark.leaves_keys]

SAMPLES = json.loads(Path(__file__).with_name("format_1.json").read_text())
#: How old a sample is when it is restored, in milliseconds: not so new that its server is.
AGE = 10_000
#: A time in milliseconds, or the start of one in microseconds: a fence, a ticket or a rank.
TIME = re.compile(r"\b\d{13}(?=(\d{3})?\b)")
RUN_ID = re.compile(r"\b[0-9a-f]{40}\b")


@pytest.fixture
def restore(app, redis_server):
    """Stores a sample as if this server had just held it. Returns its parked messages' task id."""
    client = redis_server.client

    def restore(name):
        shift = int(time.time() * 1000) - AGE - SAMPLES[name]["captured"]
        text = TIME.sub(lambda found: str(int(found[0]) + shift), json.dumps(SAMPLES[name]["keys"]))
        for key, stored in json.loads(RUN_ID.sub(client.info()["run_id"], text)).items():
            match stored:
                case {"hash": fields}:
                    client.hset(key, mapping=fields)
                case {"zset": scores}:
                    client.zadd(key, scores)
                case {"list": items}:
                    client.rpush(key, *items)
                case _:
                    client.set(key, stored["string"])
        message = client.lindex("parked", 0)
        return message and json.loads(message)["headers"]["id"]

    return restore


@pytest.fixture
def deliver(launcher):
    """Starts a worker on the parked messages."""
    return lambda: launcher.start_worker(args=["-Q", "celery,parked"], concurrency=1)


def at_lock(app, name):
    entries = singleton(app, "why", name)[1]["locks"][name]
    return [(entry["task_id"], entry["state"]) for entry in entries]


def at_job(task):
    return [(entry.task_id, entry.state) for entry in TASKS[task].lock_status("k", {}).jobs]


def is_free(app, name):
    try:
        with hold(name, wait=0, app=app):
            return True
    except LockUnavailable:
        return False


def ran():
    return [run.details["call"] for run in journal.runs()]


IN_LINE = [("holder", "running"), ("first", "waiting"), ("second", "waiting")]
MOVED_UP = [("first", "reserved"), ("second", "waiting")]


def test_a_line_at_a_lock_moves_up_and_is_not_passed(app, restore):
    restore("line at a lock")
    assert at_lock(app, "k") == IN_LINE

    singleton(app, "release", "holder", "--force")

    assert (is_free(app, "k"), is_free(app, "another")) == (False, True)
    assert at_lock(app, "k") == MOVED_UP


def test_a_line_at_a_job_moves_up(app, restore):
    restore("line at a job")
    assert at_job("wait") == IN_LINE

    singleton(app, "release", "holder", "--force")

    assert sorted(at_job("wait")) == MOVED_UP


@pytest.mark.parametrize("sample", ["reservation", "kept permit"])
def test_a_reserved_permit_is_given_to_nobody_else(app, restore, sample):
    restore(sample)

    assert (is_free(app, "k"), is_free(app, "another")) == (False, True)
    assert at_lock(app, "k") == [("first", "reserved")]


def test_copies_of_a_message_that_has_run_are_dropped(restore, deliver):
    task_id = restore("marker of a message")
    journal.open_all()

    deliver().wait_for_record("copy", count=2, task_id=task_id)

    assert ran() == []


def test_a_follower_takes_the_value_of_the_run_that_has_ended(app, restore, deliver):
    task_id = restore("marker of a generation")

    deliver()

    assert app.AsyncResult(task_id).get(TIMEOUT) == "original"
    assert ran() == []


def test_a_call_older_than_the_newest_is_replaced(app, restore, deliver):
    older = app.AsyncResult(restore("newest"))

    deliver()

    older.get(TIMEOUT, propagate=False)
    assert older.state == "REVOKED"
    assert TASKS["latest"].delay("k", {"call": "newest"}).get(TIMEOUT) == "newest"
    assert ran() == ["newest"]


def test_a_retry_is_joined_and_then_runs(restore, deliver):
    task_id = restore("retry claim")
    assert at_job("join") == [(task_id, "retrying")]

    joined = TASKS["join"].delay("k", {"call": "duplicate"})
    deliver()

    assert (joined.id, joined.get(TIMEOUT)) == (task_id, "original")
    assert [(run.task_id, run.retries) for run in journal.runs()] == [(task_id, 1)]


@pytest.mark.parametrize("revoked", [True, False])
def test_a_queued_job_is_joined_unless_its_id_is_revoked(restore, redis_server, revoked):
    task_id = restore("revoked id")
    if not revoked:
        redis_server.client.delete("{singleton}:1:revoked")

    result = TASKS["join"].apply_async(("k", {"call": "duplicate"}), queue="parked")

    assert (result.id != task_id) == revoked

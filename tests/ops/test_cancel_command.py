"""What ``cancel_job``, ``control.cancel`` and ``singleton cancel`` take, and what they report."""

from unittest.mock import Mock

import pytest
from celery import Celery, shared_task
from celery.exceptions import TaskRevokedError

from celery_singleton_lock import ConfigurationError, IdentityError, Lock, SingletonTask, control
from celery_singleton_lock.testing import SingletonLocks
from tests.support import journal
from tests.support.command_line import cli, data


@shared_task(base=SingletonTask, name="books.post", unique_on=["account"], locks=["book:{book}"])
def post(account, book):
    journal.work(account)


@shared_task(base=SingletonTask, name="books.audit", on_duplicate="allow", locks=["book:{book}"])
def audit(book):
    journal.work("audit")


@shared_task(base=SingletonTask, name="books.free", on_duplicate="allow")
def free():
    pass


@pytest.fixture
def in_memory(tmp_path):
    with SingletonLocks() as locks:
        nowhere = f"redis+socket://{tmp_path}/none.sock"
        locks.app = Celery("users", broker=nowhere, backend=nowhere)
        locks.queue_calls(locks.app)
        yield locks


def by_command(app, *words):
    return [call["task_id"] for call in data(app, "cancel", *words)["cancelled"]]


def ids(calls):
    return [call.task_id for call in calls]


@pytest.mark.parametrize(
    ("cancel", "cancelled"),
    [
        (lambda app, first: ids(post.cancel_job(1)), {1}),
        (lambda app, first: ids(post.cancel_job(account=1, book="b")), {1}),
        (lambda app, first: ids(control.cancel(first)), {1}),
        (lambda app, first: ids(control.cancel(post)), {1, 2, 3}),
        (lambda app, first: ids(control.cancel(Lock("book:a"))), {1, 2, "audit"}),
        (lambda app, first: by_command(app, first.id), {1}),
        (lambda app, first: by_command(app, "books.post", "--args", "[1]"), {1}),
        (lambda app, first: by_command(app, "books.audit"), {"audit"}),
        (lambda app, first: by_command(app, "book:b"), {3}),
    ],
)
def test_each_target_cancels_its_calls_and_no_others(in_memory, cancel, cancelled):
    with in_memory.held("book:a", "book:b"):
        results = {number: post.delay(number, book) for number, book in enumerate("aab", 1)}
        results["audit"] = audit.delay("a")
        in_memory.advance()
        assert set(cancel(in_memory.app, results[1])) == {results[name].id for name in cancelled}
        for name in cancelled:
            with pytest.raises(TaskRevokedError):
                results[name].get(timeout=1)
        in_memory.advance()
        assert (post.lock_status(1).state == "idle") == (1 in cancelled)
    in_memory.advance(5)

    assert {run.label for run in journal.runs()} == results.keys() - cancelled


def test_a_cancelled_run_is_idle_at_once_and_can_still_be_released(in_memory):
    app = in_memory.app
    with in_memory.running(post, 1, "a") as task_id:
        audit.delay("a")
        in_memory.advance()
        told = cli(app, "cancel", "books.post", "--args", "[1]")
        assert told.exit_code == 0
        assert told.stdout == f"Cancelled: books.post[{task_id}], which was running.\n"

        for found in (post.lock_status(1), post.lock_status(1, "a"), control.status(task_id)):
            assert (found.state, found.jobs) == ("idle", [])
            assert "was cancelled, and keeps its locks" in str(found)
        assert control.status("book:a").state == "held"
        assert "running (cancelled)" in cli(app, "list").stdout
        assert ids(control.release(post, [1], force=True).released) == [task_id]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["books.post"], 3, "Running jobs go on"),
        (["books.post", "--args", "[1]"], 3, "no run or message of this job"),
        (["books.post", "--args", "[1]"], 3, "The cancel is noted all the same"),
        (["4e32009e-3b39-4969-ad7b-8f0f593d560c"], 3, "ordinary task's call, use revoke()"),
        (["celery.chord"], 2, "does not have base=SingletonTask"),
        (["books.pots"], 3, "Did you mean the task books.post?"),
        (["books.post", "--args", "[]"], 2, "'account'"),
        (["books.audit", "--args", '["a"]'], 2, "Cancel one call by its id"),
        (["books.free"], 2, "takes no lock"),
        (["book:{book}"], 2, "is a template"),
    ],
)
def test_the_command_says_why_it_cancelled_nothing(in_memory, words, code, message):
    told = cli(in_memory.app, "cancel", *words)
    assert (told.exit_code, message in told.output) == (code, True)


def test_cancel_job_never_stands_for_the_whole_task(in_memory):
    with pytest.raises(IdentityError, match="'account'"):
        post.cancel_job()
    with pytest.raises(ConfigurationError, match="arguments name no job"):
        audit.cancel_job("a")


@pytest.mark.leaves_keys
@pytest.mark.filterwarnings("ignore:Results are not stored")
def test_in_eager_mode_only_the_command_cancels(app):
    queued = post.delay(1, "a")
    app.conf.task_always_eager = True
    assert post.cancel_job(1) == []
    assert by_command(app, "books.post") == [queued.id]


def test_a_cancel_counts_although_the_result_backend_fails(in_memory, monkeypatch, caplog):
    queued = post.delay(1, "a")
    with monkeypatch.context() as outage:
        outage.setattr(post.backend, "get_state", Mock(side_effect=ConnectionError))
        assert ids(post.cancel_job(1)) == [queued.id]
    in_memory.advance()

    assert (queued.state, journal.runs()) == ("REVOKED", [])
    assert "the result backend failed (ConnectionError)" in caplog.text

"""``control`` does from Python what the commands do, with typed results and errors."""

import math
import pickle
import sys
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from email.utils import format_datetime

import pytest
from celery import Celery, shared_task

from celery_singleton_lock import (
    ConfigurationError,
    IdentityError,
    Lock,
    LockUnavailable,
    SingletonTask,
    control,
    hold,
)
from celery_singleton_lock.testing import SingletonLocks
from tests.support import decorators
from tests.support.command_line import abandon, cli, data

NOW = datetime(2030, 1, 1, 12, tzinfo=timezone.utc)


@shared_task(base=SingletonTask, name="control.export", unique_on=["account"], locks=["disk"])
def export(account, rows):
    pass


@shared_task(name="control.ordinary")
def ordinary():
    pass


@pytest.fixture
def in_memory(tmp_path):
    """An app with no server, whose calls wait for ``in_memory.advance()``."""
    with SingletonLocks() as locks:
        locks.app = Celery("users", broker=f"redis+socket://{tmp_path}/none.sock")
        locks.queue_calls(locks.app)
        locks.task = lambda body, **options: locks.app.task(
            base=SingletonTask, shared=False, lazy=False, **options
        )(body)
        yield locks


@pytest.mark.leaves_keys
def test_each_function_gives_a_typed_result_that_can_be_pickled(app):
    queued = export.delay(7, ["a row"])
    abandon(app, "disk")

    listed = control.listing()
    assert [(job.task_id, job.state, job.waiters) for job in listed.jobs] == [
        (queued.id, "queued", 0)
    ]
    assert [lock.lock for lock in listed.locks] == ["disk"]
    assert control.listing(export).locks == control.listing("control.export").locks == []
    for target in ([queued], [queued.id], [export], [export.name], [export, [7]]):
        assert control.status(*target).task_id == queued.id
    assert control.status(Lock("disk")).state == control.status("disk").state == "held"
    assert control.status(Lock(queued.id)).state == "idle"

    refused, released = control.release("disk"), control.release(Lock("disk"), force=True)
    assert (bool(refused), len(refused.refused), refused.before.state) == (False, 1, "held")
    assert (bool(released), len(released.released)) == (True, 1)
    assert not control.release("disk")
    assert [entry.task_id for entry in control.release(export, [7]).released] == [queued.id]

    paused = control.pause(export)
    assert (paused.seconds_left, paused.entry.task) == (None, export.name)
    swept, findings = control.sweep(dry_run=True), control.doctor()
    assert (swept.checked, swept.deleted) == (1, [])
    assert "pause" in [finding.check for finding in findings]
    assert (control.resume(export), control.resume(export)) == (True, False)

    for result in (listed, refused, paused, swept, findings):
        assert pickle.loads(pickle.dumps(result)) == result
        assert b"celery_singleton_lock.control" in pickle.dumps(result)


@pytest.mark.parametrize(
    ("seconds", "left"),
    [
        (90, 90),
        (0.5, 0.5),
        (Decimal(90), 90),
        (" 90\r\n", 90),
        (b"90", 90),
        ("15m", 900),
        (timedelta(hours=1), 3600),
        (NOW + timedelta(minutes=2), 120),
        (format_datetime(NOW + timedelta(minutes=2), usegmt=True), 120),
        ("Tuesday, 01-Jan-30 12:02:00 GMT", 120),
        ("Tue Jan  1 12:02:00 2030", 120),
        (None, None),
        (math.inf, None),
        (0, 0),
        ("0", 0),
        (0.0001, 0),
        (-3, 0),
        ("Wed, 21 Oct 2015 07:28:00 GMT", 0),
    ],
)
def test_a_time_is_read_as_people_have_it(in_memory, monkeypatch, seconds, left):
    monkeypatch.setattr(in_memory.app, "now", lambda: NOW)
    assert control.pause("api", seconds).seconds_left == left
    assert control.status("api").state == ("idle" if left == 0 else "paused")


@pytest.mark.parametrize(
    ("seconds", "message"),
    [
        *((bad, "must be a number") for bad in ("", "soon", "1, 2", True, math.nan, [5], b"\xff")),
        (NOW.replace(tzinfo=None), "with a time zone"),
        ("1893499200", "Unix time"),
    ],
)
def test_a_time_that_cannot_be_read_pauses_nothing(in_memory, seconds, message):
    with pytest.raises(ConfigurationError, match=message):
        control.pause("api", seconds)
    assert control.listing().pauses == []


def test_a_shorter_pause_never_ends_a_longer_one(in_memory):
    pauses = [control.pause("api", seconds) for seconds in (60, 5, 0, 90, None, 3600, 0)]
    assert [pause.seconds_left for pause in pauses] == [60, 60, 60, 90, None, None, None]
    assert [pause.was_longer for pause in pauses] == [False, True, True, False, False, True, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: control.pause(ordinary), "does not have base=SingletonTask"),
        (lambda: control.pause(7), "not int"),
        (lambda: control.pause(export.AsyncResult("an id")), "one job cannot be paused"),
        (lambda: control.status(export, 7), "args must be a list"),
        (lambda: control.status(export, "7"), "args must be a list"),
        (lambda: control.status(export, kwargs=[7]), "kwargs must be a dict"),
        (lambda: control.status(Lock("disk"), [7]), "give the task"),
        (lambda: control.status("control.exprt", [7]), "did you mean control.export"),
        (lambda: control.listing(Lock("disk")), "takes a task"),
    ],
)
def test_a_wrong_target_is_named(in_memory, call, message):
    with pytest.raises(ConfigurationError, match=message):
        call()


def test_a_lock_can_have_the_name_of_a_task(in_memory):
    assert control.pause(Lock(export.name)).entry.lock == export.name
    assert export.lock_status(7).state == "idle"


def test_a_task_is_found_by_name_before_its_module_is_imported(in_memory, tmp_path, monkeypatch):
    (tmp_path / "late_tasks.py").write_text(
        "from celery import current_app\n"
        "from celery_singleton_lock import SingletonTask\n"
        "@current_app.task(base=SingletonTask, name='late', shared=False)\n"
        "def late(): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    in_memory.app.conf.imports = ["late_tasks"]

    assert control.pause("late").entry.task == "late"
    del sys.modules["late_tasks"]


def test_without_redis_each_function_raises_lock_unavailable(app, lock_server):
    lock_server.stop()
    for function in (control.status, control.release, control.pause, control.resume):
        with pytest.raises(LockUnavailable, match="Redis cannot be used"):
            function("api")
    for function in (control.listing, control.sweep):
        with pytest.raises(LockUnavailable, match="Redis cannot be used"):
            function()


def test_in_eager_mode_only_the_command_line_reaches_redis(app):
    with hold("disk"):
        app.conf.task_always_eager = True
        assert control.pause("disk", 60).entry is None
        assert not control.resume("disk")
        assert not control.release("disk", force=True)
        assert (control.status("disk").state, control.listing().locks) == ("idle", [])
        assert [len(data(app, "list")[part]) for part in ("locks", "pauses")] == [1, 0]


def payload_last(account, payload): ...
def payload_first(payload, account): ...
def positional_only(account, payload, /): ...
def with_default(account, payload="usual"): ...
@decorators.with_db
def decorated(db, account, payload): ...


@pytest.mark.parametrize(
    ("body", "unique_on", "call", "question"),
    [
        (payload_last, ["account"], [7, "big"], ([7], {})),
        (payload_last, lambda account: account, [7, "big"], ([], {"account": 7})),
        (payload_last, ["account"], [(7, 8), "big"], ([(7, 8)], {})),
        (payload_last, [], [7, "big"], ([], {})),
        (payload_first, ["account"], ["big", 7], ([], {"account": 7})),
        (positional_only, ["account"], [7, "big"], ([7], {})),
        (with_default, ["account"], [7, "big"], ([7], {})),
        (decorated, ["account"], {"account": 7, "payload": "big"}, ([], {"account": 7})),
    ],
)
@pytest.mark.parametrize("locks", [["big"], ["{payload}", "other"], lambda payload: [payload]])
def test_a_question_needs_only_the_identity(in_memory, body, unique_on, call, question, locks):
    task = in_memory.task(body, unique_on=unique_on, locks=locks, typing=body is not decorated)
    with in_memory.held("big"):
        result = task.delay(**call) if isinstance(call, dict) else task.delay(*call)
        in_memory.advance()
        found = task.lock_status(*question[0], **question[1])

    assert (found.state, found.task_id, found.jobs[0].lock) == ("waiting", result.id, "big")
    assert [entry.state for entry in found.locks["big"]] == ["running", "waiting"]
    assert "None" not in found.locks


@pytest.mark.parametrize(
    ("unique_on", "args", "kwargs"),
    [
        (None, [7], {}),
        (["payload"], [7], {}),
        (lambda **everything: 1, [7], {}),
        (["account"], [7, 8, 9], {}),
        (["account"], [7], {"paylod": 8}),
    ],
)
def test_a_question_that_names_no_job_is_refused(in_memory, unique_on, args, kwargs):
    with pytest.raises(IdentityError):
        in_memory.task(payload_last, unique_on=unique_on).lock_status(*args, **kwargs)


def test_why_with_a_bare_task_name_tells_of_all_its_jobs(in_memory):
    app, task = in_memory.app, in_memory.task(payload_last, locks=["account:{account}"])
    assert cli(app, "why", task.name).exit_code == 3
    export.delay(1, [])
    with in_memory.held(*(f"account:{number}" for number in range(12))):
        results = [task.delay(number, "") for number in range(13)]
        in_memory.advance()
        told, found = cli(app, "why", task.name), data(app, "why", task.name)

    assert {job["task_id"] for job in found["jobs"]} == {result.id for result in results[:12]}
    assert (told.exit_code, found["state"], len(found["locks"])) == (0, "waiting", 12)
    assert told.stdout.count("has 1 holder") == told.stdout.count("is waiting") == 10
    assert "And 2 more." in told.stdout
    assert "And 2 more locks." in told.stdout

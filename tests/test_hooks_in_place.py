"""Hooks under ``apply()``, eager mode and the test helpers, however the task has come by them."""

import json
import subprocess
import sys
from unittest import mock

import pytest
from celery import Celery, Task, signals, states
from celery.app.task import Context
from celery.exceptions import Retry

from celery_singleton_lock import SingletonTask
from celery_singleton_lock import signals as lock_signals
from celery_singleton_lock.testing import SingletonLocks

pytestmark = pytest.mark.core

RUN = ["prerun", "acquired", "before_start", "body", "after_return", "released", "postrun"]
heard = []


def before_start(self, task_id, args, kwargs):
    heard.append("before_start")


def after_return(self, status, retval, task_id, args, kwargs, einfo):
    heard.append("after_return")


HOOKS = {"before_start": before_start, "after_return": after_return}
Mixin = type("Mixin", (Task,), HOOKS)

#: For each, the app's settings and the decorator's options.
WAYS = {
    "subclass": ({}, {"base": type("Base", (SingletonTask,), HOOKS)}),
    "mixin first": ({}, {"base": type("Base", (Mixin, SingletonTask), {})}),
    "mixin last": ({}, {"base": type("Base", (SingletonTask, Mixin), {})}),
    "decorator": ({}, {"base": SingletonTask, **HOOKS}),
    "annotation": ({"task_annotations": {"hooked": HOOKS}}, {"base": SingletonTask}),
    "annotated __call__": (
        {"task_annotations": {"hooked": {"__call__": lambda task: task.run()}}},
        {"base": SingletonTask, **HOOKS},
    ),
    "app's class": ({"task_cls": Mixin}, {"base": SingletonTask}),
}


@pytest.fixture(autouse=True)
def locks():
    names = {
        signals.task_prerun: "prerun",
        signals.task_postrun: "postrun",
        lock_signals.lock_acquired: "acquired",
        lock_signals.lock_released: "released",
    }

    def hear(signal, **_):
        heard.append(names[signal])

    heard.clear()
    for signal in names:
        signal.connect(hear)
    with SingletonLocks() as locks:
        yield locks
    for signal in names:
        signal.disconnect(hear)


def note_body():
    heard.append("body")


def define(settings, options, body=note_body):
    settings = dict(settings)
    app = Celery(broker="memory://", task_cls=settings.pop("task_cls", None))
    app.conf.update(result_backend="cache+memory://", **settings)
    return app.task(body, name="hooked", lazy=False, shared=False, **options)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("call", ["apply", "eager", "queued"])
def test_both_hooks_run_under_the_locks(locks, way, call):
    job = define(*WAYS[way])
    job.app.conf.task_always_eager = call == "eager"

    if call == "queued":
        locks.queue_calls(job.app)
        job.delay()
        locks.advance()
    else:
        (job.apply if call == "apply" else job.delay)()

    assert heard == RUN


def test_a_hook_that_is_set_on_the_task_itself_runs_under_the_locks():
    job = define(*WAYS["subclass"])

    with mock.patch.object(job, "before_start", side_effect=lambda *_: heard.append("mock")):
        job.apply()
        job.before_start.assert_called_once()
    job.apply()

    assert heard == [step.replace("before_start", "mock") for step in RUN] + RUN


def test_a_wrapper_around_after_return_keeps_the_locks_to_its_end():
    job = define(*WAYS["subclass"])
    inner = job.after_return

    def wrapper(*args):
        inner(*args)
        heard.append("wrapper's end")

    job.after_return = wrapper
    job.apply()

    assert heard[-4:] == ["after_return", "wrapper's end", "released", "postrun"]


def test_a_mock_of_an_intercepted_method_can_be_configured_through_the_task():
    job = define(*WAYS["subclass"])

    with mock.patch.object(job, "AsyncResult"):
        job.AsyncResult.return_value = "a result"
        assert job.AsyncResult("id") == "a result"


def test_a_unit_test_can_call_the_hooks_under_a_request_of_its_own():
    job = define(*WAYS["subclass"])
    job.push_request(id="id", called_directly=False, args=[], kwargs={}, delivery_info={"a": 1})

    job.before_start("id", [], {})
    job.after_return(states.SUCCESS, None, "id", [], {}, None)

    assert heard == ["before_start", "after_return"]


def test_an_applied_tasks_request_can_be_dumped_as_json():
    def body(self):
        return json.dumps(vars(self.request))

    job = define({}, {"base": SingletonTask, "bind": True, **HOOKS}, body)

    assert json.loads(job.apply(task_id="mine").get())["id"] == "mine"


def test_none_switches_a_base_class_hook_off():
    job = define({}, {**WAYS["subclass"][1], "before_start": None, "after_return": None})

    assert job.apply().successful()
    assert heard == ["prerun", "acquired", "body", "released", "postrun"]


def test_a_direct_call_has_no_hooks_and_a_hook_can_be_called_by_itself():
    job = define(*WAYS["subclass"])

    job()
    job.before_start("id", (), {})
    job.after_return(states.SUCCESS, None, "id", (), {}, None)

    assert heard == ["acquired", "body", "released", "before_start", "after_return"]


def test_a_call_that_cannot_have_its_locks_has_neither_hook(locks):
    job = define({}, {"base": SingletonTask, "locks": ["account"], **HOOKS})

    with locks.held("account"):
        heard.clear()
        assert job.apply().failed()
        assert heard == ["prerun", "postrun"]


def test_a_body_that_calls_after_return_itself_keeps_its_locks():
    def body(self):
        self.after_return(states.SUCCESS, None, "id", (), {}, None)
        return self.lease.held

    assert define({}, {"base": SingletonTask, "bind": True, **HOOKS}, body).apply().get()


def test_the_body_sees_what_before_start_changes_in_its_arguments():
    def add_session(self, task_id, args, kwargs):
        kwargs["session"] = "open"

    def body(session=None):
        return session

    job = define({}, {"base": SingletonTask, "before_start": add_session}, body)

    assert job.apply().get() == "open"


@pytest.mark.parametrize("propagates", [False, True])
def test_a_before_start_that_raises_fails_the_run_and_frees_its_locks(propagates):
    def fail(self, *_):
        raise KeyError

    job = define({}, {"base": SingletonTask, **HOOKS, "before_start": fail})

    with pytest.raises(KeyError):
        job.apply(throw=propagates).get()

    clean_up = [] if propagates else ["after_return"]  # As in plain Celery.
    assert heard == ["prerun", "acquired", *clean_up, "released", "postrun"]


@pytest.mark.parametrize("where", ["class", "pushed request"])
def test_a_direct_call_works_where_a_test_pretends_that_it_is_none(where):
    def body(self, number):
        assert self.lease.held
        if not number:
            raise self.retry(countdown=0)
        return number

    job = define({}, {"base": SingletonTask, "bind": True}, body)
    if where == "pushed request":
        job.push_request(id="id", called_directly=False)

    with mock.patch.object(Context, "called_directly", where != "class"):
        assert [job(7), job(8)] == [7, 8]
        with pytest.raises(Retry):
            job(0)


EARLY_RECEIVER = """
from celery import Celery, signals
from celery.exceptions import Ignore

@signals.task_postrun.connect
def show(task, **_):
    print("locked" if hasattr(task, "lease") else "free")

from celery_singleton_lock import SingletonTask
from celery_singleton_lock.testing import SingletonLocks

app = Celery(broker="memory://")

@app.task(base=SingletonTask)
def job():
    raise Ignore  # So Celery calls no after_return.

with SingletonLocks() as locks:
    locks.queue_calls(app)
    job.delay()
    locks.advance()
"""


def test_a_postrun_receiver_that_is_older_than_the_library_is_outside_the_locks():
    assert subprocess.check_output([sys.executable, "-c", EARLY_RECEIVER], text=True) == "free\n"


def test_queued_calls_that_are_replaced_or_join_late_are_revoked(locks):
    job = define({}, {"base": SingletonTask, "on_duplicate": "latest", **HOOKS})
    other = job.app.task(note_body, name="hooked too", base=SingletonTask, lazy=False, shared=False)
    published, revoked = [], []

    def note_id(headers, **_):
        published.append(headers["id"])

    def note_revoke(request, **_):
        revoked.append(request.id)

    locks.queue_calls(job.app)
    signals.before_task_publish.connect(note_id)
    signals.task_revoked.connect(note_revoke)
    try:
        for task in (job, job, other, other):
            task.delay()
        locks.advance()
    finally:
        signals.before_task_publish.disconnect(note_id)
        signals.task_revoked.disconnect(note_revoke)

    assert revoked == published[::3]
    ends = [job.AsyncResult(each).state for each in published]
    assert ends == [states.REVOKED, states.SUCCESS, states.SUCCESS, states.REVOKED]
    assert heard.count("before_start") == heard.count("after_return") == 1

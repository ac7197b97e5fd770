"""A message with an odd id or a malformed header runs, and disturbs no other."""

import math
import uuid

import pytest
from celery import shared_task
from celery.result import AsyncResult

from celery_singleton_lock import SingletonTask, hold
from tests.support import journal, wait_until
from tests.support.deliveries import wait_until_settled
from tests.support.lines import LONG_TTL
from tests.support.records import logged

# Celery's Redis backend can store nothing under a number or a lone surrogate.
pytestmark = [
    pytest.mark.settings(singleton_lock_ttl=LONG_TTL, task_ignore_result=True),
    pytest.mark.worker(concurrency=2),
]


@shared_task
def plain(label):
    journal.work(label)


@shared_task(base=SingletonTask)
def joins(label):
    journal.work(label)


@shared_task(base=SingletonTask, locks=["account"])
def locks(label):
    journal.work(label)


@shared_task(base=SingletonTask, on_duplicate="latest")
def latest(label):
    journal.work(label)


@shared_task(base=SingletonTask, on_duplicate="wait")
def waits(label):
    journal.work(label)


@shared_task(base=SingletonTask, bind=True)
def retries(self, label):
    if not self.request.retries:
        raise self.retry(countdown=0)
    journal.work(label)


IDS = {
    "UUID": lambda number: uuid.UUID(int=number),
    "int": lambda number: 2**60 + number,
    "lone surrogate": lambda number: f"\ud800{number}",
    "odd text": lambda number: f'{{é}}: "\0\n%s {number}',
}


def assert_each_runs_once(celery_setup, redis_server, labels):
    def missing():
        return sorted(set(labels) - {run.label for run in journal.ended()})

    worker = celery_setup.worker
    wait_until(lambda: not (missing() and worker.alive), lambda: f"runs of {missing()}")
    assert worker.alive
    wait_until_settled(redis_server)
    assert sorted(run.label for run in journal.runs() if run.label in labels) == sorted(labels)
    assert celery_setup.records("unavailable") == celery_setup.records("bad_key") == []


@pytest.mark.parametrize("kind", IDS)
def test_a_task_id_may_be_anything_that_celery_takes(
    celery_setup, redis_server, kind, caplog, monkeypatch
):
    # A result unsubscribes when it is collected, and the backend makes no key of some of these ids.
    monkeypatch.setattr(AsyncResult, "__del__", lambda _: None)
    app, sent = celery_setup.app, {}
    with hold("account", app=app):  # so that some have to wait
        for task in (plain, joins, locks, latest, waits, retries):
            for way in ("apply_async", "send_task"):
                label = f"{task.name} by {way}"
                sent[label] = task_id = IDS[kind](len(sent) + 1)
                if way == "apply_async":
                    assert task.apply_async([label], task_id=task_id).id == task_id
                else:
                    app.send_task(task.name, [label], task_id=task_id, ignore_result=True)
        journal.wait_ended(f"{plain.name} by send_task")
        wait_until(
            lambda: len(celery_setup.records("waiting")) >= 2 or not celery_setup.worker.alive,
            "two jobs to wait",
        )

    assert_each_runs_once(celery_setup, redis_server, sent)
    assert logged(caplog, "unavailable") == []
    for label, task_id in sent.items():  # The body sees the id as it was given.
        (run,) = journal.runs(label)
        assert run.task_id == (repr(task_id) if kind == "UUID" else task_id)


def malformed_headers(task_id):
    yield from ("text", 7, [1], {}, {"v": 1}, {"v": 1, "id": task_id}, {"v": [1], "id": task_id})
    sound = {"v": 1, "id": task_id, "call": f"call of {task_id}"}
    wrong = {
        "call": [None, 7, ["a"], "\ud800"],
        "job": [7, {"a": 1}],
        "gen": [7, ["a"], "\ud800"],
        "rank": ["abc", ["1"], math.inf, "nan"],
        "ticket": ["abc", {"a": 1}, "nan", "1e999"],
        "put_offs": ["abc", [1], -1, 1e308],
    }
    for name, values in wrong.items():
        for value in values:
            yield sound | {"gen": f"gen of {task_id}", name: value}


def test_a_malformed_header_is_treated_as_absent(celery_setup, redis_server):
    app, labels = celery_setup.app, []
    for task in (joins, locks, latest):
        for number, shown in enumerate(malformed_headers("its id")):
            task_id = uuid.uuid4().hex
            header = list(malformed_headers(task_id))[number]
            labels.append(f"{task.name} with {shown!a}")
            app.send_task(
                task.name,
                labels[-1:],
                task_id=task_id,
                headers={"singleton_lock": header},
                ignore_result=True,
            )

    assert_each_runs_once(celery_setup, redis_server, labels)

"""Which calls are the same job, as callers and real workers see it."""

import time
from datetime import datetime, timezone
from decimal import Decimal
from uuid import UUID

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal

pytestmark = [pytest.mark.core, pytest.mark.settings(singleton_lock_ttl=30)]


@shared_task(base=SingletonTask)
def job(x, y=10, *rest, **more):
    journal.work(gate="go")


@shared_task(base=SingletonTask, unique_on=["x"])
def by_name(x, y=10):
    pass


@shared_task(base=SingletonTask, unique_on=[])
def by_task(x, y=10):
    pass


@shared_task(base=SingletonTask, unique_on=lambda x, y=10: x.lower())
def by_function(x, y=10):
    pass


def call(*args, **kwargs):
    return args, kwargs


@pytest.mark.leaves_keys
@pytest.mark.parametrize(
    ("task", "first", "second", "same"),
    [
        ("job", call(1), call(x=1), True),
        ("job", call(1), call(1, 10), True),
        ("job", call(1, a=1, b=2), call(1, b=2, a=1), True),
        ("job", call({"a": 1, "b": 2}), call({"b": 2, "a": 1}), True),
        ("job", call((1, 2)), call([1, 2]), True),
        ("job", call({1: "a"}), call({"1": "a"}), True),
        ("job", call(1), call("1"), False),
        ("job", call(1), call(True), False),
        ("job", call(1), call(1, 11), False),
        ("job", call(1, 2), call(2, 1), False),
        ("job", call([1, 2]), call([2, 1]), False),
        ("job", call(1, 10, 3), call(1, 10, 4), False),
        ("job", call(1, a=1), call(1, b=1), False),
        ("by_name", call(1, 2), call(y=3, x=1), True),
        ("by_name", call(1, 2), call(2, 2), False),
        ("by_task", call(1), call(2), True),
        ("by_function", call("A", 1), call("a", 2), True),
        ("by_function", call("a"), call("b"), False),
    ],
    ids=str,
)
def test_calls_are_one_job_when_their_bound_arguments_agree(app, task, first, second, same):
    ids = {app.tasks[f"{__name__}.{task}"].apply_async(*call).id for call in (first, second)}

    assert len(ids) == (1 if same else 2)


@pytest.mark.leaves_keys
def test_unique_on_can_leave_out_an_argument_with_no_stable_form(app):
    first, second = (by_name.apply_async([1, object()], serializer="pickle") for _ in range(2))

    assert first.id == second.id


@pytest.mark.leaves_keys
def test_a_deploy_that_adds_a_parameter_keeps_identities(app):
    def old(x):
        pass

    def new(x, added=None):
        pass

    ids = set()
    for version in (old, new):
        ids.add(app.task(version, base=SingletonTask, name="deployed", shared=False).delay(1).id)
        app.tasks.unregister("deployed")

    assert len(ids) == 1


@pytest.mark.settings(accept_content=["json", "pickle"])
@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_a_worker_finds_the_identity_that_the_caller_found(celery_setup, serializer):
    value = {
        "id": UUID(int=7),
        "at": datetime(2030, 1, 2, 3, 4, tzinfo=timezone.utc),
        "price": Decimal("9.90"),
        "nested": [(1, 2), {3: ("a", b"b")}],
    }
    sent = celery_setup.app.send_task(job.name, [value], serializer=serializer)
    journal.wait_started()  # under an identity that only the worker has computed

    called = job.apply_async([value], serializer=serializer)
    time.sleep(0.3)  # time for it to start, if it were taken for another job
    journal.open("go")

    assert sent.get(TIMEOUT) is called.get(TIMEOUT) is None
    assert len(journal.runs()) == 1

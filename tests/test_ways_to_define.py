"""Every way of defining a Celery task can make a singleton."""

import pytest
from celery import shared_task
from celery._state import connect_on_app_finalize
from pydantic import BaseModel

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.deliveries import wait_in_line

pytestmark = pytest.mark.core


class Account(BaseModel):
    number: int


def body(value):
    journal.work(gate="go")
    return value


@shared_task(base=SingletonTask, name="shared")
def shared(value):
    return body(value)


@shared_task(base=SingletonTask, name="bound", bind=True)
def bound(self, value):
    return body(value)


@shared_task(base=SingletonTask, name="autoretry", autoretry_for=(OSError,), default_retry_delay=0)
def autoretry(value):
    if not journal.runs("failed"):
        with journal.record("failed"):
            raise OSError
    return body(value)


@shared_task(base=SingletonTask, name="pydantic", pydantic=True)
def with_pydantic(value: Account) -> Account:
    assert isinstance(value, Account)
    return body(value)


@shared_task(name="no base")
def no_base(value):
    return body(value)


class ClassBased(SingletonTask):
    name = "class"

    def run(self, value):
        return body(value)


@connect_on_app_finalize
def define_on(app):
    """Runs for each test's app and in each worker, as ``shared_task`` does."""
    app.register_task(ClassBased())

    @app.task(base=SingletonTask, name="app.task", shared=False)
    def decorated(value):
        return body(value)


def assert_singleton(celery_setup, name):
    task, value = celery_setup.app.tasks[name], {"number": 7}
    results = [task.delay(value)]
    journal.wait_started("job")

    results += [task.delay(value=value), celery_setup.app.send_task(name, [value])]
    wait_in_line(celery_setup, results[-1])
    assert len(journal.runs("job")) == 1
    journal.open("go")

    assert [result.get(TIMEOUT) for result in results] == [value] * 3
    assert journal.max_overlap("job") == 1


@pytest.mark.parametrize("name", ["app.task", "shared", "bound", "class", "autoretry", "pydantic"])
def test_a_task_is_a_singleton_however_it_is_defined(celery_setup, name):
    assert_singleton(celery_setup, name)


@pytest.mark.settings(task_cls="celery_singleton_lock:SingletonTask")
def test_task_cls_makes_every_task_a_singleton(celery_setup):
    assert_singleton(celery_setup, "no base")


@pytest.mark.settings(task_cls="celery_singleton_lock:SingletonTask")
def test_task_cls_leaves_celerys_own_tasks_working(celery_setup):
    journal.open("go")

    assert no_base.map([1, 1, 2]).delay().get(TIMEOUT) == [1, 1, 2]
    assert no_base.chunks([(1,), (1,)], 1).delay().get(TIMEOUT) == [[1], [1]]

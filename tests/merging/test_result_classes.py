"""A call's result, joined or not, can do whatever the task's own result class can."""

import pickle

import pytest
from celery import states
from celery.contrib.abortable import AbortableAsyncResult, AbortableTask
from celery.result import AsyncResult

from celery_singleton_lock import SingletonTask

pytestmark = [pytest.mark.core, pytest.mark.leaves_keys]


class Before(AbortableTask, SingletonTask):
    pass


class After(SingletonTask, AbortableTask):
    pass


class Doubled(AsyncResult):
    def __init__(self, task_id, backend, factor):
        super().__init__(task_id, backend)
        self.factor = factor

    def __reduce_args__(self):
        return self.id, self.backend, self.factor

    def get(self, timeout):
        return self.factor * super().get(timeout)


def define(app, **options):
    @app.task(lazy=False, shared=False, **options)
    def job():
        pass

    return job


@pytest.mark.parametrize("base", [Before, After])
def test_an_abortable_job_is_aborted_through_a_joined_result(app, base):
    job = define(app, base=base)
    first, joined = job.delay(), job.delay()
    assert (first.joined, joined.joined) == (False, True)
    assert not job.is_aborted(task_id=first.id)

    joined.abort()

    assert job.is_aborted(task_id=first.id)
    for result in (first, joined, *pickle.loads(pickle.dumps([first, joined]))):
        assert isinstance(result, AbortableAsyncResult)
        assert result.is_aborted()


@pytest.mark.parametrize("base", [Before, After])
@pytest.mark.parametrize("through", [0, 1], ids=["its own result", "a joined result"])
def test_the_next_call_does_not_join_an_aborted_job(app, base, through):
    job = define(app, base=base)
    results = job.delay(), job.delay()

    results[through].abort()

    assert not job.delay().joined


def test_a_result_class_keeps_its_own_arguments_and_methods(app):
    job = define(
        app, base=SingletonTask, AsyncResult=lambda task, id_: Doubled(id_, task.backend, 2)
    )
    first, joined = job.delay(), job.delay()
    loaded = pickle.loads(pickle.dumps(joined))
    app.backend.store_result(first.id, 21, states.SUCCESS)

    for result in (first, joined, loaded):
        result.forget()  # It is shared, so this leaves it alone.

    assert [result.get(5) for result in (first, joined, loaded)] == [42] * 3
    assert loaded.joined


def test_the_next_call_does_not_join_a_job_that_was_revoked_through_another_class(app):
    job = define(app, base=Before)

    job.delay().revoke()

    assert not job.delay().joined


def test_a_task_that_takes_no_lock_also_says_that_it_did_not_join(app):
    assert define(app, base=Before, on_duplicate="allow").delay().joined is False


@pytest.mark.parametrize("owner", ["app", "task"])
def test_a_result_class_that_is_assigned_later_serves_joined_calls_too(app, owner):
    job = define(app, base=SingletonTask)
    job.delay(), job.delay()
    {"app": app, "task": job}[owner].AsyncResult = AbortableAsyncResult

    joined = job.delay()

    assert joined.joined
    assert isinstance(joined, AbortableAsyncResult)

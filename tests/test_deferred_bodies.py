"""A body runs inside the call that holds its locks, or not at all."""

import asyncio
import functools
import inspect

import pytest
from celery import Task

from celery_singleton_lock import ConfigurationError, SingletonTask
from tests.support import journal
from tests.support.leaks import library_keys

pytestmark = pytest.mark.core


async def coroutine():
    journal.work()


def generator():
    yield journal.work()


async def async_generator():
    yield journal.work()


bodies = pytest.mark.parametrize("body", [coroutine, generator, async_generator])


def build(app, body, base=SingletonTask, **options):
    return app.task(base=base, name="job", shared=False, lazy=False, **options)(body)


@bodies
@pytest.mark.parametrize("options", [{}, {"on_duplicate": "allow", "locks": ["ledger"]}], ids=str)
def test_a_body_that_nothing_runs_is_refused_when_the_task_is_built(app, body, options):
    with pytest.raises(ConfigurationError, match=r"job: .* after its locks are released"):
        build(app, body, **options)


def test_a_class_is_refused_when_it_is_registered(app):
    class AsyncRun(SingletonTask):
        async def run(self):
            pass

    class AsyncCall(SingletonTask):
        async def __call__(self):
            pass

    for cls in (AsyncRun, AsyncCall):
        with pytest.raises(ConfigurationError, match=r"asyncio\.run"):
            app.register_task(cls())


@bodies
def test_a_body_that_comes_out_of_the_call_fails_and_can_no_longer_run(app, body):
    made = []

    @functools.wraps(body)
    def hides_it():
        made.append(body())
        return made[0]

    with pytest.raises(ConfigurationError, match="after its locks are released"):
        build(app, hides_it)()

    assert not journal.runs()
    if body is coroutine:
        assert inspect.getcoroutinestate(made[0]) == inspect.CORO_CLOSED


def test_a_coroutine_that_was_only_scheduled_is_cancelled(app):
    def schedules():
        return asyncio.ensure_future(coroutine())

    async def main():
        with pytest.raises(ConfigurationError, match="after its locks are released"):
            build(app, schedules)()
        await asyncio.sleep(0)

    asyncio.run(main())

    assert not journal.runs()


def test_a_plain_function_may_return_a_generator(app):
    def lazy():
        return (number for number in (1, 2))

    assert list(build(app, lazy)()) == [1, 2]


def test_a_task_that_takes_no_lock_may_return_a_coroutine(app):
    asyncio.run(build(app, coroutine, on_duplicate="allow")())

    assert len(journal.runs()) == 1


class Awaits(Task):
    def __call__(self, *args, **kwargs):
        return asyncio.run(self.run(*args, **kwargs))


def awaited(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return asyncio.run(function(*args, **kwargs))

    return wrapper


class ReplacesRun(SingletonTask):
    def __init__(self):
        super().__init__()
        self.run = awaited(self.run)


@pytest.mark.parametrize(
    "by", ["base", "later base", "__init__", "decorator", "app's class", "annotation"]
)
def test_a_coroutine_that_is_run_inside_the_call_has_its_lock(app, redis_server, by):
    async def is_locked():
        await asyncio.sleep(0)
        return bool(library_keys(redis_server.client))

    if by == "app's class":
        app.Task = Awaits
    if by == "annotation":
        app.conf.task_annotations = {"job": {"run": staticmethod(awaited(is_locked))}}
    base = {
        "base": type("Base", (Awaits, SingletonTask), {}),
        "later base": type("Base", (SingletonTask, Awaits), {}),
        "__init__": ReplacesRun,
    }.get(by, SingletonTask)

    assert build(app, awaited(is_locked) if by == "decorator" else is_locked, base)() is True


class Batches(Task):
    """The shape of celery-batches' class, which cannot be installed beside the newest Celery."""

    flush_every = 10

    def __init__(self):
        self._buffer = []

    def Strategy(self, task, app, consumer):  # noqa: N802
        return self._buffer.append


@pytest.mark.parametrize("place", ["first", "last", "app's class"])
def test_celery_batches_is_refused(app, place):
    bases = {"first": (Batches, SingletonTask), "last": (SingletonTask, Batches)}
    if place == "app's class":
        app.Task = Batches

    def flush(requests):
        pass

    with pytest.raises(ConfigurationError, match=r"celery-batches.*hold\(\)"):
        build(app, flush, type("Both", bases.get(place, (SingletonTask,)), {}))

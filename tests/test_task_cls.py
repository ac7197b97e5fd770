"""With ``task_cls=``, Celery's own tasks and the app's errbacks inherit the base, and work."""

import pytest
from celery import Celery, chord, group, shared_task

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal

pytestmark = [
    pytest.mark.settings(task_cls="celery_singleton_lock:SingletonTask", singleton_lock_ttl=600),
    pytest.mark.worker(concurrency=2),
]


@shared_task
def echo(value):
    return value


@shared_task(bind=True)
def fans_out(self):
    return self.replace(group(echo.s(1), echo.s(1), echo.s(2)))


@shared_task
def fails(gate=None):
    journal.work(gate=gate)
    raise ValueError("no such account")


@shared_task
def errback(request, error, traceback):
    journal.work("errback", id=request.id)


@shared_task
def errback_by_id(task_id):
    journal.work("errback", id=task_id)


@shared_task(bind=True)
def bound_errback(self, task_id):
    journal.work("errback", id=task_id)


@pytest.fixture
def extra_settings(request, tmp_path):
    """With files for results, a chord needs ``celery.chord_unlock``."""
    return {"result_backend": f"file://{tmp_path}"} if hasattr(request, "param") else {}


@pytest.mark.core
@pytest.mark.parametrize("extra_settings", ["files"], indirect=True)
def test_chords_that_poll_give_every_value(celery_setup):
    results = [chord([echo.s(1), echo.s(1), echo.s(2)], echo.s()).delay() for _ in range(2)]

    assert [result.get(TIMEOUT, interval=0.05) for result in results] == [[1, 1, 2]] * 2
    assert "celery.chord_unlock" in celery_setup.logs()


def test_celerys_own_tasks_are_never_merged(celery_setup):
    cleanups = [celery_setup.app.tasks["celery.backend_cleanup"].delay() for _ in range(2)]
    starmaps = [echo.starmap([(1,), (1,)]).delay() for _ in range(2)]

    assert len({result.id for result in cleanups + starmaps}) == 4
    assert [result.get(TIMEOUT) for result in cleanups + starmaps] == [None, None, [1, 1], [1, 1]]
    assert fans_out.delay().get(TIMEOUT) == [1, 1, 2]


@pytest.mark.leaves_keys
@pytest.mark.parametrize("options", [{}, {"base": SingletonTask}], ids=["task_cls", "base"])
def test_a_task_of_the_apps_that_is_named_like_celerys_is_a_singleton(app, options):
    @app.task(name="celery.nightly", lazy=False, shared=False, **options)
    def nightly():
        pass

    assert [nightly.delay().joined for _ in range(2)] == [False, True]


@pytest.mark.core
def test_every_kind_of_errback_is_called(celery_setup):
    for count, task in enumerate([errback, errback_by_id, bound_errback], 1):
        result = fails.apply_async(link_error=task.s())

        assert journal.wait_ended("errback", count)[-1].details == {"id": result.id}
        result.get(TIMEOUT, propagate=False)


def test_an_errback_is_called_from_the_main_process_after_a_hard_time_limit(celery_setup):
    result = fails.apply_async(["never"], link_error=errback.s(), time_limit=1)

    assert journal.wait_ended("errback")[0].details == {"id": result.id}


def test_a_failed_chord_calls_its_errback(celery_setup):
    result = chord([fails.s(), echo.s(1)], echo.s().on_error(errback.s())).delay()

    assert journal.wait_ended("errback")[0].details == {"id": result.id}


@pytest.mark.core
def test_each_app_gives_its_own_settings_to_its_tasks():
    def job():
        pass

    for enabled in (True, False):
        app = Celery(task_acks_late=enabled, task_ignore_result=enabled)

        task = app.task(job, base=SingletonTask, shared=False)

        assert (task.acks_late, task.ignore_result) == (enabled, enabled)

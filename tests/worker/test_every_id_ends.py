"""Whoever has seen an id being published also sees it end."""

import pytest
from celery import shared_task, signals, states

from celery_singleton_lock import SingletonTask
from harness import Proxy
from tests.support import TIMEOUT, journal, wait_until
from tests.support.deliveries import stored_state, wait_until_settled

pytestmark = pytest.mark.worker(concurrency=2)


def work(gate=None):
    journal.work(gate=gate)


join = shared_task(base=SingletonTask, name="every id: join")(work)
unread = shared_task(base=SingletonTask, name="every id: unread", ignore_result=True)(work)
latest = shared_task(base=SingletonTask, name="every id: latest", on_duplicate="latest")(work)
restart = shared_task(
    base=SingletonTask, name="every id: restart", on_duplicate="restart", unique_on=[]
)(work)


@shared_task(ignore_result=True)
def ordinary():
    journal.work("ordinary")


@signals.task_revoked.connect
def note_revoke(sender, request, terminated, signum, expired, **_):
    if sender.name.startswith("every id"):
        journal.work("revoked", id=request.id, task=request.task, how=[terminated, signum, expired])


@pytest.fixture
def published():
    """The ids for which a ``before_task_publish`` receiver would have stored a row."""
    ids = []

    def note(headers, **_):
        ids.append(headers["id"])

    signals.before_task_publish.connect(note)
    yield ids
    signals.before_task_publish.disconnect(note)


@pytest.mark.core
def test_a_call_that_is_replaced_or_joins_late_is_revoked_once(
    celery_setup, redis_server, published
):
    app = celery_setup.app
    stopped = restart.delay("never")
    journal.wait_started()
    restart.delay().get(TIMEOUT)
    replaced, _ = (latest.apply_async(countdown=1) for _ in range(2))
    first, joined = join.delay("go"), join.delay("go")
    late = app.AsyncResult(published[-1])
    assert joined.id == first.id != late.id
    unread.delay("go")
    unread.delay("go")
    late_and_unread = app.AsyncResult(published[-1])

    journal.open("go")
    wait_until_settled(redis_server)

    ended = [stopped, replaced, late, late_and_unread]
    wait_until(lambda: len(journal.ended("revoked")) >= len(ended), "the signals")
    wait_until(late.ready, "the joined call's state")
    signalled = [run.details for run in journal.runs("revoked")]
    assert sorted(each["id"] for each in signalled) == sorted(result.id for result in ended)
    assert all(each["how"] == [False, None, False] and each["task"] for each in signalled)
    assert [stored_state(result) for result in ended] == [states.REVOKED] * 3 + [states.PENDING]
    assert str(late.result) == f"joined {first.id}"
    assert stored_state(first) == states.SUCCESS


@pytest.mark.worker(count=0)
def test_a_silent_result_backend_does_not_let_a_joined_call_hold_up_other_tasks(
    celery_setup, redis_server, published
):
    with Proxy(redis_server.port) as backend:
        celery_setup.start_worker(settings={"result_backend": backend.url})
        first = join.delay("go")
        journal.wait_started()
        backend.blackhole()
        assert join.delay("go").joined
        late = celery_setup.app.AsyncResult(published[-1])

        ordinary.delay()

        journal.wait_ended("ordinary")
        assert not late.ready()
        backend.heal()
        wait_until(late.ready, "the joined call's state")
        journal.open("go")
        first.get(TIMEOUT)
        wait_until_settled(redis_server)

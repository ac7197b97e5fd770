"""Under ``task_always_eager`` no Redis is needed, and mistakes still show."""

import pytest

from celery_singleton_lock import IdentityError, SingletonTask
from tests.support.apps import make_app

pytestmark = pytest.mark.core


@pytest.fixture
def eager_app():
    return make_app({"broker_url": "memory://", "task_always_eager": True})


def test_every_way_of_calling_works_with_no_redis(eager_app):
    @eager_app.task(base=SingletonTask)
    def double(number):
        return 2 * number

    assert double.delay(1).get() == double.apply([1]).get() == double(1) == 2
    assert (double.s(1) | double.s()).delay().get() == 4


def test_nothing_is_merged(eager_app):
    calls = []

    @eager_app.task(base=SingletonTask, on_duplicate="raise")
    def again():
        calls.append(again.request.id)
        if len(calls) < 3:
            again.delay()

    assert again.delay().successful()
    assert len(set(calls)) == 3


def test_a_retry_runs(eager_app):
    @eager_app.task(base=SingletonTask, bind=True)
    def flaky(self):
        if self.request.retries < 2:
            raise self.retry(countdown=0)
        return self.request.retries

    assert flaky.delay().get() == 2


def test_a_body_can_use_its_lease(eager_app):
    @eager_app.task(base=SingletonTask, bind=True)
    def guarded(self):
        self.lease.check()
        return self.lease.held, self.lease.fence

    held, fence = guarded.delay().get()
    assert held
    assert isinstance(fence, int)


def test_an_argument_with_no_stable_form_still_raises(eager_app):
    @eager_app.task(base=SingletonTask, serializer="pickle")
    def job(value):
        pass

    with pytest.raises(IdentityError, match="unique_on"):
        job.delay(object())

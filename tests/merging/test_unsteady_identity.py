"""A ``unique_on`` function that gives each process another value strands nothing, and is named."""

from contextvars import ContextVar

import pytest
from celery import shared_task, signals
from celery.exceptions import TimeLimitExceeded

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal, wait_until
from tests.support.deliveries import wait_until_settled
from tests.support.lines import LONG_TTL

pytestmark = [pytest.mark.settings(singleton_lock_ttl=LONG_TTL), pytest.mark.worker(concurrency=2)]

#: The caller sets both. A pool's child sets the tenant alone, and the main process neither.
tenant, user = ContextVar("tenant", default=None), ContextVar("user", default=None)


def current_tenant():
    return tenant.get()


def current_user():
    return user.get()


def set_tenant(**_):
    tenant.set("secret tenant")


@signals.worker_init.connect
def set_tenant_before_each_task(sender, **_):
    if __name__ in sender.app.conf.imports:
        signals.task_prerun.connect(set_tenant)


@pytest.fixture(autouse=True)
def in_a_request():
    tokens = tenant.set("secret tenant"), user.set("secret user")
    yield
    for token in tokens:
        token.var.reset(token)


@shared_task(base=SingletonTask, unique_on=current_user)
def by_user():
    journal.work("by user")


@shared_task(base=SingletonTask, unique_on=current_user, locks=["disk"])
def by_user_with_a_lock():
    journal.work("by user")


@shared_task(base=SingletonTask, unique_on=current_tenant, locks=["disk"])
def by_tenant_with_a_lock():
    journal.work("by tenant")


@shared_task(base=SingletonTask, unique_on=current_tenant)
def by_tenant(hangs=False):
    journal.work("by tenant", gate="never" if hangs else None)
    return "done"


def assert_the_cause_is_logged(celery_setup, *tasks):
    for task in tasks:
        celery_setup.wait_for_record("identity", task_name=task.name)
    assert all("unique_on" in record.message for record in celery_setup.records("identity"))
    assert "secret" not in str(celery_setup.records("identity"))


def test_a_job_that_the_worker_names_otherwise_leaves_no_claim(celery_setup, redis_server):
    tasks = [by_user, by_user_with_a_lock, by_tenant_with_a_lock]
    for task in tasks * 2:
        result = task.delay()
        assert not result.joined
        result.get(TIMEOUT)
        wait_until_settled(redis_server)

    assert (len(journal.runs("by user")), len(journal.runs("by tenant"))) == (4, 2)
    assert_the_cause_is_logged(celery_setup, by_user, by_user_with_a_lock)


def test_a_job_that_the_main_process_ends_is_not_joined_afterwards(celery_setup, redis_server):
    with pytest.raises(TimeLimitExceeded):
        by_tenant.apply_async([True], time_limit=1).get(TIMEOUT)
    assert by_tenant.delay().get(TIMEOUT) == "done"

    terminated = by_tenant.delay(True)
    # The runs are not counted, because a time limit can end a job before its body has begun.
    wait_until(lambda: terminated.id in {run.task_id for run in journal.runs()}, "the job to start")
    celery_setup.app.control.revoke(terminated.id, terminate=True, signal="KILL")
    wait_until(terminated.ready, "the job to end")
    assert by_tenant.delay().get(TIMEOUT) == "done"

    expired = by_tenant.apply_async(countdown=0.3, expires=0.1)
    wait_until(expired.ready, "the job to expire")
    wait_until_settled(redis_server)
    assert celery_setup.records("identity") == []  # The caller and the pool agree.

"""Where the broker holds nothing, a job that must wait is published again, and not as a retry."""

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal

pytestmark = pytest.mark.settings(
    accept_content=["json", "pickle"], broker_transport_options={"ack_emulation": False}
)


@shared_task(base=SingletonTask, bind=True, max_retries=0)
def describe(self, value):
    journal.work()
    request = self.request
    return {
        "type": type(value).__name__,
        "argsrepr": request.argsrepr,
        "kwargsrepr": request.kwargsrepr,
        "header": request.get("tenant"),
        "priority": request.delivery_info["priority"],
        "time limits": request.timelimit,
        "parent": request.parent_id,
        "retries": request.retries,
    }


@shared_task
def plain(value=None):
    return value


@pytest.fixture
def put_off(celery_setup, lock_proxy):
    """Sends a job while its worker cannot reach the locks, and waits until it comes round again."""

    def send(*args, **options):
        lock_proxy.refuse()
        result = describe.apply_async(args, **options)
        celery_setup.wait_for_log(f"[{result.id}] received", count=2)
        assert journal.runs() == []
        return result

    return send


@pytest.mark.core
def test_a_job_that_is_put_off_keeps_its_id_and_spends_no_retry(put_off, lock_proxy):
    result = put_off(1)
    assert result.state == "PENDING"
    lock_proxy.heal()

    assert result.get(TIMEOUT)["retries"] == 0
    assert [run.task_id for run in journal.runs()] == [result.id]


@pytest.mark.core
def test_a_job_that_is_put_off_keeps_the_options_of_its_call(celery_setup, put_off, lock_proxy):
    result = put_off(
        ("hunter2",),  # JSON would make a list of it
        serializer="pickle",
        argsrepr="(<hidden>,)",
        kwargsrepr="{<hidden>}",
        headers={"tenant": "acme"},
        priority=3,
        time_limit=90,
        soft_time_limit=80,
    )
    lock_proxy.heal()

    assert result.get(TIMEOUT) == {
        "type": "tuple",
        "argsrepr": "(<hidden>,)",
        "kwargsrepr": "{<hidden>}",
        "header": "acme",
        "priority": 3,
        "time limits": [90, 80],
        "parent": None,
        "retries": 0,
    }
    assert "hunter2" not in celery_setup.logs()


def test_a_job_that_is_put_off_keeps_its_callback(put_off, lock_proxy):
    callback = plain.s()
    called_back = callback.freeze()
    result = put_off(1, link=callback)
    lock_proxy.heal()

    assert called_back.get(TIMEOUT) == result.get(TIMEOUT)


@pytest.mark.worker(concurrency=1)
def test_a_job_that_is_put_off_leaves_its_slot_to_others(put_off, lock_proxy):
    result = put_off(1)

    assert plain.delay("ran").get(TIMEOUT) == "ran"
    assert journal.runs() == []
    lock_proxy.heal()
    result.get(TIMEOUT)

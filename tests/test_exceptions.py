"""Every exception of ours survives pickling and the result backend."""

import pickle

import pytest
from celery import current_app, shared_task

from celery_singleton_lock import (
    ConfigurationError,
    DuplicateTask,
    IdentityError,
    LockLost,
    LockUnavailable,
    SingletonTask,
    hold,
)
from tests.support import TIMEOUT, journal, wait_until

KINDS = [ConfigurationError, DuplicateTask, IdentityError, LockLost, LockUnavailable]


@shared_task(base=SingletonTask, on_duplicate="raise", serializer="pickle")
def busy(value=None):
    journal.work(gate="go")


@shared_task(base=SingletonTask, bind=True, max_hold=0.2, on_lock_lost="continue")
def overstays(self):
    wait_until(lambda: not self.lease.held, "max_hold to pass")
    self.lease.check()


def provoke(kind):
    """Makes the library itself raise ``kind``."""
    if kind == "ConfigurationError":
        current_app.task(base=SingletonTask, lazy=False, shared=False, lock_ttl=-1)(provoke)
    elif kind == "DuplicateTask":
        busy.delay()
    elif kind == "IdentityError":
        busy.delay(object())
    elif kind == "LockLost":
        overstays()
    elif kind == "LockUnavailable":
        with hold("taken", wait=0):
            pass


@shared_task
def fail_with(kind):
    try:
        provoke(kind)
    except Exception as error:
        journal.work(kind, message=str(error), copy=pickle.dumps(error).hex())
        raise


@pytest.mark.core
@pytest.mark.settings(accept_content=["json", "pickle"], singleton_lock_ttl=30)
@pytest.mark.parametrize(
    "extra_settings", [{"result_serializer": "json"}, {"result_serializer": "pickle"}], ids=str
)
def test_every_exception_survives_pickling_and_the_result_backend(celery_setup, extra_settings):
    running = busy.delay()
    journal.wait_started()

    for kind in KINDS:
        with hold("taken", wait=TIMEOUT):
            from_backend = fail_with.delay(kind.__name__).get(TIMEOUT, propagate=False)
        [raised] = journal.runs(kind.__name__)
        unpickled = pickle.loads(bytes.fromhex(raised.details["copy"]))

        for copy in (from_backend, unpickled):
            assert type(copy) is kind
            assert str(copy) == raised.details["message"]
            if kind is DuplicateTask:
                assert copy.task_id == running.id

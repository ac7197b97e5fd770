"""A holder, a retry or a call that comes back after the world has moved on."""

import os
import signal
import threading
import time

import pytest
import redis
from celery import shared_task

from celery_singleton_lock import LockLost, SingletonTask, hold, signals
from celery_singleton_lock.config.locks import PermitSpec
from celery_singleton_lock.config.policies import POLICIES
from celery_singleton_lock.store import Holder, Message, Restorable, store_of
from celery_singleton_lock.store.verdicts import Joined, Send
from tests.store import LONG_TIMEOUTS
from tests.support import LONG_TTL, TIMEOUT, journal, short_lease, wait_until

pytestmark = pytest.mark.settings(singleton_lock_options=LONG_TIMEOUTS)


@shared_task(base=SingletonTask, on_duplicate="latest", unique_on=[], acks_late=True, bind=True)
def save(self, text):
    if text == "old" and not self.request.retries:
        self.retry(countdown=0, queue="unread", throw=False)
        return
    journal.work(text)


@shared_task(base=SingletonTask, bind=True, ignore_result=True)
def requeues(self):
    journal.work("run")
    if len(journal.runs("run")) == 1:
        self.signature_from_request().apply_async()
        journal.wait_at("go")


@shared_task(base=SingletonTask, max_hold=0.2)
def hangs():
    time.sleep(TIMEOUT)


@shared_task(base=SingletonTask)
def job():
    pass


def test_a_retry_of_a_run_that_has_ended_does_not_overwrite_newer_arguments(
    celery_setup, redis_server
):
    old = save.delay("old")
    old.get(TIMEOUT)
    celery_setup.wait_for_log(f"[{old.id}] succeeded")
    save.delay("new").get(TIMEOUT)
    assert redis_server.client.rpoplpush("unread", "celery")  # The retry arrives only now.

    celery_setup.wait_for_log("was replaced by a newer call")
    assert [run.label for run in journal.runs()] == ["new"]


def test_a_job_with_a_parent_can_requeue_itself(celery_setup):
    result = requeues.apply_async(parent_id="its parent")
    celery_setup.wait_for_log(f"[{result.id}] waits for")
    journal.open("go")

    assert len(journal.wait_ended("run", count=2)) == 2


def test_a_receiver_that_blocks_does_not_delay_the_interruption(app):
    interrupted = threading.Event()
    order = []

    def slow(**_):
        order.append(interrupted.wait(TIMEOUT / 3))

    signals.lock_lost.connect(slow)
    try:
        with pytest.raises(LockLost):
            hangs()
        interrupted.set()
        wait_until(lambda: order, "the receiver")
    finally:
        signals.lock_lost.disconnect(slow)
    assert order == [True]


@short_lease
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_process_learns_that_the_lease_has_ended(app):
    with hold("a", app=app) as lease:
        if not (child := os.fork()):
            signal.alarm(TIMEOUT)
            while lease.held:
                time.sleep(0.05)
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@short_lease
def test_a_holder_does_not_restore_its_lock_after_the_grace_period(app, redis_server):
    store = store_of(app)
    holder = Holder("cut off", [PermitSpec("a")], LONG_TTL)
    granted = store.acquire(holder)
    redis_server.client.flushall()
    with hold("a", wait=TIMEOUT, app=app):
        pass

    own = Restorable(granted.epoch, int(granted.fence), 1)
    assert store.renew([(holder, own)])[1] == {"cut off"}


@pytest.mark.leaves_keys
def test_a_claim_from_before_a_failover_is_not_joined(app, redis_server):
    def claim(name):
        message = Message("t", POLICIES["rerun"], LONG_TTL, name, name, identity="1")
        return message, store_of(app).claim(message)

    first, verdict = claim("first")
    first.assign_run(verdict.run_name, None)
    store_of(app).confirm(first, verdict.due)
    assert isinstance(claim("second")[1], Joined)
    redis_server.client.delete("{singleton}:1:epoch")  # Its run may have begun on the old master.

    _, verdict = claim("third")
    assert (type(verdict), verdict.run_name) == (Send, "third")


class NoToken(redis.CredentialProvider):
    def get_credentials(self):
        raise RuntimeError("the token service is down")


@pytest.mark.leaves_keys
def test_a_call_is_published_when_the_credential_provider_fails(app, redis_server):
    app.conf.singleton_lock_options = {"credential_provider": NoToken()}

    job.delay()

    assert redis_server.client.llen("celery") == 1


@shared_task(base=SingletonTask)
def restartable():
    journal.work("run", gate="go")
    return "done"


def test_a_call_just_after_a_terminate_starts_the_job_again(celery_setup):
    first = restartable.delay()
    journal.wait_started()
    celery_setup.worker.signal(signal.SIGSTOP)  # so that the call comes before the worker hears
    first.revoke(terminate=True)
    second = restartable.delay()
    celery_setup.worker.signal(signal.SIGCONT)

    assert not second.joined
    journal.wait_started(count=2)
    journal.open("go")
    assert second.get(TIMEOUT) == "done"

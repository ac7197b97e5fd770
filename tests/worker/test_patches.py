"""A worker whose Celery is not as a patch expects still starts, says so, and keeps jobs apart."""

import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Task, shared_task, signals
from celery.app import trace
from celery.concurrency import solo
from celery.concurrency.base import BasePool, apply_target
from celery.worker import WorkController
from celery.worker.consumer import Consumer
from celery.worker.control import Panel, control_command
from celery.worker.request import Request

from celery_singleton_lock import SingletonTask, hold
from celery_singleton_lock.patches import checks
from celery_singleton_lock.worker.main.request import SingletonRequest
from celery_singleton_lock.worker.patches import Patches
from celery_singleton_lock.worker.patches import consumer as consumer_patches
from celery_singleton_lock.worker.patches import events as event_patches
from celery_singleton_lock.worker.patches import pool as pool_patches
from celery_singleton_lock.worker.patches import requests as request_patches
from celery_singleton_lock.worker.patches import worker_state as state_patches
from tests.support import POOLS, TIMEOUT, journal, wait_until
from tests.support.brokers import on_brokers
from tests.support.deliveries import wait_in_line
from tests.support.stories import deliveries, shut_down, values, wait_for_delivery

pytestmark = pytest.mark.worker(count=0, concurrency=3)


@signals.celeryd_init.connect
def change_celery(**_):
    change = os.environ.get("CHANGE")
    if change == "several":
        del Task.replace, WorkController.wait_for_soft_shutdown
        del Panel.data["revoke_by_stamped_headers"], Panel.data["dump_reserved"]
    elif change == "payload":
        del Request._payload


class FixedConsumer(Consumer):
    """It keeps the way to the pool that it was made with."""

    def __setattr__(self, name, value):
        if name != "on_task_request" or name not in vars(self):
            super().__setattr__(name, value)


class OwnPool(BasePool):
    """A pool that is derived from none of Celery's."""

    body_can_be_buffer = True

    def on_apply(self, target, args, kwargs, callback, accept_callback, **_):
        job = (target, args, kwargs, callback, accept_callback)
        threading.Thread(target=apply_target, args=job).start()


class TracingPool(solo.TaskPool):
    """It replaces Celery's tracer, as celery-aio-pool does."""

    def __init__(self, *args, **kwargs):
        build_tracer = trace.build_tracer

        def build_own_tracer(name, task, *args, **kwargs):
            if os.environ["BODIES_RUN"] == "in another thread":
                run = task.run
                task.run = lambda: ThreadPoolExecutor().submit(run).result()
            return build_tracer(name, task, *args, **kwargs)

        trace.build_tracer = build_own_tracer
        super().__init__(*args, **kwargs)


@shared_task(base=SingletonTask, locks=["printer"])
def job(number):
    journal.work(seconds=0.1)
    return number


@shared_task
def ordinary():
    return "done"


def with_pool(name, **env):
    return {"pool": "custom", "env": {"CELERY_CUSTOM_WORKER_POOL": f"{__name__}:{name}", **env}}


def run_two_jobs_behind_a_holder(celery_setup, times_delivered):
    with hold("printer"):
        results = [job.delay(number) for number in range(2)]
        wait_for_delivery(celery_setup, *results, count=times_delivered)
        assert ordinary.delay().get(TIMEOUT) == "done"
        assert journal.runs() == []
    assert values(results) == [0, 1]
    assert (len(journal.runs()), journal.max_overlap()) == (2, 1)
    shut_down(celery_setup.worker)
    assert not celery_setup.records("bug")
    return results


@pytest.mark.core
@pytest.mark.parametrize("pool", POOLS)
def test_every_patch_takes_hold_of_this_celery(celery_setup):
    celery_setup.start_worker()

    assert job.delay(1).get(TIMEOUT) == 1
    assert celery_setup.records("plain_path") == []


@pytest.mark.parametrize(
    ("worker", "named"),
    [
        (
            {"env": {"CHANGE": "several"}},
            [
                "the revoke commands",
                "the inspect commands",
                "Task.replace",
                "WorkController.wait_for_soft_shutdown",
            ],
        ),
        (with_pool("OwnPool"), ["the pool"]),
    ],
    ids=["removed names", "an unknown pool"],
)
def test_without_a_patch_a_waiting_job_is_published_again(celery_setup, worker, named):
    celery_setup.start_worker(**worker)

    run_two_jobs_behind_a_holder(celery_setup, times_delivered=2)

    (warning,) = celery_setup.records("plain_path", levelname="WARNING")
    assert warning.patches == named
    assert all(name in warning.message for name in named)


@pytest.mark.parametrize(
    ("worker", "named"),
    [
        ({"env": {"CHANGE": "payload"}}, "Task.Request (Request has no _payload)"),
        (
            {"settings": {"worker_consumer": f"{__name__}:FixedConsumer"}},
            "Consumer.on_task_request (on_task_request of FixedConsumer cannot be replaced)",
        ),
    ],
    ids=["a removed name", "a patch that does not hold"],
)
def test_without_an_essential_patch_a_job_waits_in_its_slot(
    celery_setup, redis_server, worker, named
):
    celery_setup.start_worker(**worker)
    celery_setup.app.control.revoke("any")
    wait_until(lambda: redis_server.client.zcard("{singleton}:1:revoked"), "the revoke to be noted")

    results = run_two_jobs_behind_a_holder(celery_setup, times_delivered=1)

    assert [deliveries(celery_setup, result) for result in results] == [1, 1]
    (warning,) = celery_setup.records("plain_path")
    assert named in warning.message
    assert "waits in its pool slot" in warning.message


def test_a_tracer_is_refused_only_if_it_runs_bodies_in_another_thread(celery_setup):
    with pytest.raises(RuntimeError, match=r"exited with 1:(.|\n)*another thread.*hold\(\): .*job"):
        celery_setup.start_worker(**with_pool("TracingPool", BODIES_RUN="in another thread"))

    worker = celery_setup.start_worker(**with_pool("TracingPool", BODIES_RUN="as usual"))

    assert job.delay(1).get(TIMEOUT) == 1
    assert worker.records("plain_path") == []


@control_command()
def begin_soft_shutdown_in_the_hub(state):
    """That is where a signal's handler runs while every greenlet waits."""
    import gevent

    gevent.get_hub().loop.run_callback(state.consumer.controller.wait_for_soft_shutdown)


@pytest.mark.leaves_keys
@pytest.mark.settings(worker_soft_shutdown_timeout=90)
@on_brokers("redis")
def test_a_soft_shutdown_under_gevent_gives_waiters_back_from_a_greenlet(
    celery_setup, broker, lock_proxy
):
    celery_setup.start_worker(pool="gevent")
    with hold("printer"):
        wait_in_line(celery_setup, job.delay(1))

        celery_setup.app.control.broadcast("begin_soft_shutdown_in_the_hub")

        broker.wait_for(ready=1, unacknowledged=0)
    assert not celery_setup.records("bug")


def test_each_method_of_celerys_request_that_is_overridden_is_checked():
    overridden = {name for name in vars(SingletonRequest) if callable(vars(Request).get(name))}

    assert overridden - {"__init__"} == set(request_patches.OVERRIDDEN)


def prefork():
    from celery.concurrency.prefork import TaskPool

    return TaskPool(1)


@pytest.mark.parametrize(
    ("removed", "patch", "arguments"),
    [
        ("billiard.pool.Pool.WorkerProcess", pool_patches.see_new_children, [print]),
        ("billiard.pool.ApplyResult._write_to", pool_patches.remember_sent_jobs, [bool]),
        ("celery.concurrency.asynpool.AsynPool.flush", pool_patches.remember_sent_jobs, [bool]),
        ("celery.events.dispatcher.EventDispatcher.send", event_patches.check_events, None),
        ("celery.worker.state.revoked_stamps", state_patches.check_worker_state, []),
        ("kombu.Message.accept", request_patches.check_message_class, None),
    ],
)
def test_a_check_names_what_is_missing(monkeypatch, caplog, removed, patch, arguments):
    patches, arguments = Patches(), [] if arguments is None else [prefork(), *arguments]
    monkeypatch.delattr(removed)

    patches.apply(patch, *arguments)
    patches.warn_of_failures()

    assert not patches.can_hold_messages
    assert f"has no {removed.rpartition('.')[2]})" in caplog.text


def test_a_pool_queue_of_another_form_is_left_alone():
    patches = Patches()

    patches.apply(consumer_patches.check_pool_queue, types.SimpleNamespace(_waiters=[]))

    assert (patches.can_hold_messages, patches.can_watch_requests) == (False, True)


def test_a_name_that_celery_no_longer_reads_is_noticed():
    checks.expect_module_to_use("celery.worker.strategy", "on_task_request")

    with pytest.raises(checks.Changed, match="does not use on_task"):
        checks.expect_module_to_use("celery.worker.strategy", "on_task")

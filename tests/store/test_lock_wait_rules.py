"""What ``lock_wait=0`` does not give up for: a message or a run that is no rival."""

import pytest

from tests.support.stage import kind

pytestmark = pytest.mark.leaves_keys


def wait_for_a_slot(stage, message):
    """The main process has reserved the message's permits, and its pool is full."""
    delivery = stage.receive(message, "printer")
    assert stage.ask(delivery, reserve=True) == "reserved"
    return delivery


def test_a_follower_of_a_job_that_waits_for_a_pool_slot(stage):
    first = wait_for_a_slot(stage, stage.send(lock_wait=0))
    follower = stage.deliver(stage.send(lock_wait=0, needs_own_id=True), "printer")
    assert kind(follower.verdict) == "wait"

    assert stage.ask(first) == "granted"
    assert stage.ask(follower) == "wait"
    stage.finish(first)

    assert stage.ask(follower) == "follow"


def test_a_call_that_has_replaced_one_that_waits_for_a_pool_slot(stage):
    older = wait_for_a_slot(stage, stage.send("latest", lock_wait=0))
    newer = stage.deliver(stage.send("latest", lock_wait=0), "printer")

    assert stage.ask(older) == "replaced"
    assert stage.ask(newer) == "granted"


def test_a_call_does_give_up_for_a_run_of_its_job_that_has_started(stage):
    stage.start(stage.send("rerun", lock_wait=0))

    assert kind(stage.deliver(stage.send("rerun", lock_wait=0)).verdict) == "timedout"

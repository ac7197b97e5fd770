"""Celery can fail a job before it has its locks, and runs its errbacks before Redis hears that it
is over. A call in that time must get a run of its own."""

import pytest

from tests.support.released_store import ReleasedStore
from tests.support.stage import LEASE, kind

pytestmark = pytest.mark.leaves_keys


def fail(stage, message):
    """What the main process does at a hard time limit, or when a child has died."""
    delivery = stage.receive(message)
    stage.store.mark_closing(delivery.holder, failed=message)
    return delivery


def is_joined(stage):
    return kind(stage.claim(stage.message())) == "joined"


@pytest.mark.parametrize("kind_of_message", ["first", "followed", "follower", "from send_task"])
def test_no_call_joins_it_if_its_child_is_granted_the_locks_before_the_kill(stage, kind_of_message):
    if kind_of_message == "follower":
        stage.send()
    send = stage.message if kind_of_message == "from send_task" else stage.send
    failed = fail(stage, send(needs_own_id=kind_of_message == "follower"))
    if kind_of_message == "followed":
        stage.send()

    for _ in range(2):  # It asks again if the reply is lost.
        assert stage.ask(failed) == "granted"
        assert stage.runs() == "closing"

    assert not is_joined(stage)


def test_no_call_joins_it_and_it_leaves_nothing_once_it_is_over(stage):
    failed = fail(stage, stage.message())
    stage.store.finish(None, failed.message, "discarded")
    assert not stage.client.keys("*:job:*")

    fail(stage, stage.send())
    assert not is_joined(stage)


def test_no_call_joins_it_after_a_late_confirmation(stage):
    message = stage.message()
    stage.claim(message)
    fail(stage, message)

    stage.confirm(message)

    assert not is_joined(stage)


def test_calls_join_a_follower_that_takes_its_place(stage):
    fail(stage, stage.send())
    follower = stage.send()

    assert stage.claim(stage.message()).id == follower.id


def test_a_message_that_is_requeued_keeps_its_followers_and_can_be_joined_once_it_runs(stage):
    message, follower = stage.send(), stage.send(needs_own_id=True)
    fail(stage, message)
    stage.wait(2 * LEASE)

    again = stage.start(message)
    assert is_joined(stage)
    stage.finish(again)

    assert kind(stage.deliver(follower).verdict) == "follow"


def test_the_last_release_runs_a_message_that_is_requeued(stage, monkeypatch):
    message = stage.send()
    fail(stage, message)

    stage.store = ReleasedStore(stage.store.settings, monkeypatch)

    assert kind(stage.deliver(message).verdict) == "granted"

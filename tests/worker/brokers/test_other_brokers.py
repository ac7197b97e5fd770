"""A broker that holds nothing, here Redis without kombu's imitation of acknowledgements."""

from concurrent.futures import Future

import kombu
import pytest

from celery_singleton_lock.worker.brokers.copies import MessageCopy
from celery_singleton_lock.worker.patches import kombu_pubsub
from tests.worker.brokers.probe import SETTINGS, arrivals, ask, replace_with_copy, send_waiters


@pytest.mark.settings(**SETTINGS, broker_transport_options={"ack_emulation": False})
@pytest.mark.worker(concurrency=1)
def test_nothing_is_held_and_a_message_can_be_published_again(celery_setup):
    worker = celery_setup.worker
    (only,) = send_waiters(1)
    arrivals(worker, 1)

    assert ask(worker, "has", only) == [False]
    assert replace_with_copy(worker, only)
    assert arrivals(worker, 2) == [only, only]
    ask(worker, "acknowledge", only, only)


def delivered(**properties):
    return kombu.Message(
        body=b"[]", content_type="application/json", headers={"task": "t"}, properties=properties
    )


@pytest.mark.parametrize("name", ["delay_seconds", "DelaySeconds"])
def test_a_copy_is_not_delayed_again_on_sqs(name):
    copy = MessageCopy.of(delivered(reply_to="me", **{name: 900}), "celery", {})

    assert copy.properties == {"reply_to": "me"}


def test_a_copy_on_pub_sub_is_confirmed_only_by_its_future():
    class Client:
        """As Google's client does, it returns at once, with a future."""

        def publish(self):
            future = Future()
            future.set_exception(PermissionError())
            return future

    client = Client()
    kombu_pubsub.await_each_publish.install(client, 1)

    with pytest.raises(PermissionError):
        client.publish()

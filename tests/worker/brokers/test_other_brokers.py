"""A broker that holds nothing, here Redis without kombu's imitation of acknowledgements."""

import pytest

from tests.worker.brokers.probe import SETTINGS, arrivals, ask, send_waiters


@pytest.mark.settings(**SETTINGS, broker_transport_options={"ack_emulation": False})
@pytest.mark.worker(concurrency=1)
def test_nothing_is_held_and_a_message_can_be_published_again(celery_setup):
    worker = celery_setup.worker
    (only,) = send_waiters(1)
    arrivals(worker, 1)

    assert ask(worker, "has", only) == [False]
    assert ask(worker, "publish_again", only, headers={}) == [True]
    assert arrivals(worker, 2) == [only, only]
    ask(worker, "acknowledge", only, only)

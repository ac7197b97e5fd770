"""A task's own short lease shortens nothing that depends on the lease of a worker."""

from dataclasses import replace

import pytest

from tests.support.stage import LEASE

pytestmark = pytest.mark.leaves_keys


def test_a_dead_workers_message_keeps_its_turn_until_the_broker_has_brought_it_back(stage):
    first, second = (stage.publish(replace(stage.message("wait"), ttl=1)) for _ in range(2))
    stage.finish(stage.start(first), "died")
    waiting = stage.deliver(second)

    for _ in range(int(LEASE) + 5):
        stage.wait(1)
        assert stage.renew_tickets() == []
    stage.wait(2)
    assert stage.renew_tickets() == [waiting.holder.token]

import pytest

from celery_singleton_lock.store import keys
from tests.support import TIMEOUT
from tests.support.stage import WAITER, stage  # noqa: F401


@pytest.fixture
def woken(stage):  # noqa: F811
    """The tokens that were woken since it was last called.

    Redis may reply to a script before it sends the script's wake-ups. So this publishes a message
    of its own, which arrives after them all.
    """
    wakeups = stage.store.wakeups(WAITER)

    def woken():
        stage.client.publish(stage.store.server.key(keys.wake_channel(WAITER)), "last")
        tokens = []
        while "last" not in tokens:
            heard = wakeups.wait(TIMEOUT)
            assert heard
            tokens += [token for token, _ in heard]
        return tokens[:-1]

    yield woken
    wakeups.close()

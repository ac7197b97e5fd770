"""A race of the main process's cancel checks that a real worker meets too rarely to test there."""

from unittest import mock

from celery_singleton_lock.worker.main import cancel_checker


def test_a_step_that_was_checked_as_the_connection_closed_is_not_revoked():
    pool, loop, step = mock.Mock(), mock.Mock(closed=True), mock.MagicMock()
    checker = cancel_checker.CancelChecker(mock.Mock(), mock.Mock(), mock.Mock(), pool, loop)
    checker.close()

    checker._submit_or_end_step(step, is_cancelled=False)
    with mock.patch.object(cancel_checker.cancelled, "end") as end:
        checker._work()  # The thread's last pass.

    assert not end.called
    assert not pool.submit.called

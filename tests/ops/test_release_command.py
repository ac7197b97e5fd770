"""``release`` frees what a dead holder has, and what a live one has only by force."""

import pytest
from celery import shared_task

from celery_singleton_lock import LockLost, SingletonTask, hold
from celery_singleton_lock.store import admin, store_of
from tests.support import LONG_TTL, TIMEOUT, journal, short_lease, wait_until
from tests.support.command_line import abandon, cli, data


@shared_task(base=SingletonTask, name="export", locks=["disk"], lock_ttl=600)
def export(label):
    journal.work(label, gate="go")


@pytest.mark.settings(singleton_lock_ttl=6)
def test_a_live_holder_is_refused_and_by_force_gets_lock_lost(celery_setup):
    app, first = celery_setup.app, export.delay("first")
    journal.wait_started("first")
    export.delay("second")
    wait_until(lambda: export.lock_status("second").state == "waiting", timeout=TIMEOUT)

    for target in ([first.id], ["disk"], ["export", "--args", '["first"]']):
        refused = cli(app, "release", *target)
        assert refused.exit_code == 1
        assert "--force" in refused.stdout
    assert export.lock_status("first").state == "running"

    assert cli(app, "release", "disk", "--force").exit_code == 0
    journal.wait_started("second")
    with pytest.raises(LockLost, match="released by force"):
        first.get(TIMEOUT)
    assert export.lock_status("second").state == "running"


@short_lease
def test_a_forced_holder_does_not_restore_itself(app):
    with hold("disk", ttl=600) as lease:
        [outcome] = data(app, "release", "disk", "--force")["outcomes"]
        assert (outcome["lock"], outcome["outcome"]) == ("disk", "released")
        wait_until(lambda: not lease.held)
        assert data(app, "list")["locks"] == []


@pytest.mark.leaves_keys
@pytest.mark.worker(pool="threads")
@short_lease
def test_a_killed_holder_needs_no_force_and_loses_all_its_locks(celery_setup):
    export.delay("job")
    journal.wait_started()
    celery_setup.worker.kill()
    wait_until(lambda: export.lock_status("job").jobs[0].overdue)
    assert cli(celery_setup.app, "release", "disk").exit_code == 0
    status = export.lock_status("job")
    assert (status.state, any(status.locks.values())) == ("lost", False)


def test_a_lock_that_changed_hands_since_it_was_read_is_left_alone(app):
    store, earlier = store_of(app), abandon(app, "disk")
    read = admin.look(store, ["lock:disk"]).entries
    store.release(earlier)
    with hold("disk"):
        assert admin.free(store, read, force=True) == "gone"
        assert data(app, "why", "disk")["state"] == "held"


def test_a_holder_that_beats_again_since_it_was_read_is_refused(app, stage):
    store, bid = store_of(app), abandon(app, "disk")
    stage.wait(LONG_TTL)
    read = admin.look(store, ["lock:disk"]).entries
    assert read[0].overdue
    store.renew([(bid, None)])
    assert admin.free(store, read) == "refused"
    store.release(bid)


@pytest.mark.leaves_keys
def test_releasing_a_queued_job_lets_the_next_call_send_a_message(app):
    purged = export.delay("job")
    app.control.purge()
    assert export.delay("job").joined
    assert cli(app, "release", purged.id).exit_code == 0
    assert not export.delay("job").joined


@pytest.mark.leaves_keys
def test_releasing_a_waiting_job_leaves_the_holder_of_its_lock_alone(app):
    with hold("disk"):
        export.delay("job")
        assert cli(app, "release", "export", "--args", '["job"]', "--force").exit_code == 0
        assert cli(app, "release", "export", "--args", '["job"]', "--force").exit_code == 3
        assert data(app, "why", "disk")["state"] == "held"

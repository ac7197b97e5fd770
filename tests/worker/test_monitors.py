"""What Celery's events and ``inspect`` say of a job is true."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from celery import shared_task, signals, states
from celery.events.state import State

from celery_singleton_lock import SingletonTask, hold
from celery_singleton_lock.worker.main import budget, inspection
from tests.support import POOLS, TIMEOUT, journal, wait_until
from tests.support.deliveries import deliver_again
from tests.support.lines import in_line, wait_for_tickets

pytestmark = [
    pytest.mark.settings(worker_send_task_events=True),
    pytest.mark.worker(concurrency=2),
]

ACCOUNT = "the lock 'account:{number}'"


@shared_task(base=SingletonTask)
def report(gate=None):
    journal.work("report", gate=gate)
    return "done"


@shared_task(base=SingletonTask, ignore_result=True)
def ping():
    journal.work("ping", gate="go")


@shared_task(base=SingletonTask, on_duplicate="latest", unique_on=[])
def save(text):
    return text


@shared_task(base=SingletonTask, locks=["account:{number}"])
def sync(number, page=0):
    journal.work("sync", gate="go")


@shared_task(base=SingletonTask, unique_on=[])
def export(gate):
    """It has no named lock, so its message goes straight to the pool."""
    journal.work("export", gate=gate)


@shared_task(base=SingletonTask, on_duplicate="restart", unique_on=[])
def preview(gate):
    journal.work("preview", gate=gate)


@signals.worker_init.connect
def shrink(sender, **_):
    if sender.app.conf.get("small_line"):
        budget.BYTES, budget._LEAST_FOR_BODIES, inspection.MOST_LISTED = 0, 13_000, 4


class Monitor:
    """What Flower keeps."""

    def __init__(self):
        self.state, self.events, self.connection = State(), [], None

    def drain(self):
        with suppress(TimeoutError):
            while True:
                self.connection.drain_events(timeout=0.05)

    def hear(self, event):
        self.events.append(dict(event))
        self.state.event(event)

    def kinds(self, result):
        return [each["type"][5:] for each in self.events if each.get("uuid") == result.id]

    def wait_for(self, result, state):
        def shows():
            self.drain()
            return getattr(self.state.tasks.get(result.id), "state", None) == state

        wait_until(shows, lambda: f"{state} after {self.kinds(result)}", timeout=TIMEOUT)
        return self.state.tasks[result.id]

    def catch_up(self):
        """A worker's events come in order, so all earlier ones are here after this job's."""
        self.wait_for(save.delay("last"), states.SUCCESS)


@pytest.fixture
def monitor(celery_setup):
    monitor, app = Monitor(), celery_setup.app
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": monitor.hear})
        with receiver.consumer_context(wakeup=False) as (monitor.connection, _, _):
            monitor.drain()  # Redis is subscribed to only now.
            yield monitor


def ask(celery_setup, command, **arguments):
    (reply,) = celery_setup.app.control.broadcast(
        command, arguments, reply=True, limit=1, timeout=TIMEOUT
    )
    return reply[celery_setup.worker.hostname()]


@pytest.mark.core
def test_replaced_calls_end_as_revoked_and_never_start(celery_setup, monitor):
    *replaced, last = (save.apply_async([n], countdown=2) for n in range(5))

    monitor.wait_for(last, states.SUCCESS)

    for result in replaced:
        assert "replaced" in monitor.wait_for(result, states.REVOKED).result
        assert monitor.kinds(result) == ["received", "revoked"]
    assert monitor.kinds(last) == ["received", "started", "succeeded"]


def test_a_run_that_is_restarted_ends_as_revoked(celery_setup, monitor):
    stopped = preview.delay("never")
    journal.wait_started()

    monitor.wait_for(preview.delay(None), states.SUCCESS)

    monitor.wait_for(stopped, states.REVOKED)
    assert monitor.kinds(stopped) == ["received", "started", "revoked"]


@pytest.mark.parametrize("where", ["pool", "main process", "header"])
def test_a_merged_message_ends_as_revoked_and_names_its_job(celery_setup, monitor, where):
    job = ping.delay()
    monitor.wait_for(job, states.STARTED)
    sent = {"v": 1, "id": "merged", "call": "name"}
    headers = {
        "pool": {},
        "main process": {"singleton_lock": sent | {"policy": "join"}},
        "header": {"singleton_lock": sent | {"joined": job.id}},
    }[where]

    merged = celery_setup.app.send_task(
        ping.name, task_id="merged", headers=headers, ignore_result=True
    )

    assert monitor.wait_for(merged, states.REVOKED).into == job.id
    assert monitor.kinds(merged) == ["received", "revoked"]
    journal.open("go")
    monitor.wait_for(job, states.SUCCESS)


def test_a_follower_is_received_until_it_has_the_outcome(celery_setup, monitor):
    report.delay("go")
    journal.wait_started()
    follower = in_line(celery_setup, report.apply_async(["go"], task_id="follower"))
    monitor.catch_up()
    assert monitor.kinds(follower) == ["received"]

    journal.open("go")

    assert monitor.wait_for(follower, states.SUCCESS).result == "'done'"
    assert len(journal.runs()) == 1


@pytest.mark.leaves_keys
@pytest.mark.worker(count=0)
@pytest.mark.settings(singleton_lock_ttl=2)
def test_a_lost_job_ends_as_failed(celery_setup, monitor):
    worker = celery_setup.start_worker()
    job = report.delay("never")
    monitor.wait_for(job, states.STARTED)

    worker.kill()
    celery_setup.start_worker()

    assert "JobLost" in monitor.wait_for(job, states.FAILURE).exception


@pytest.mark.core
def test_a_copy_changes_nothing_that_is_shown_of_its_job(celery_setup, monitor):
    job = report.delay("go")
    monitor.wait_for(job, states.STARTED)

    deliver_again(celery_setup, job)
    in_line(celery_setup, job)

    assert ask(celery_setup, "reserved") == []
    assert ask(celery_setup, "query_task", ids=[job.id])[job.id][0] == "active"
    journal.open("go")
    celery_setup.wait_for_record("copy")
    monitor.wait_for(job, states.SUCCESS)  # The copy can be dropped before the child reports.
    monitor.catch_up()
    assert monitor.kinds(job) == ["received", "started", "succeeded"]


@pytest.mark.parametrize("pool", POOLS)
def test_a_job_that_comes_back_to_wait_has_not_started(celery_setup, monitor, pool):
    with ThreadPoolExecutor() as threads:
        threads.submit(export, "direct")
        journal.wait_started()
        job = in_line(celery_setup, export.delay("go"))
        monitor.catch_up()
        shown_while_waiting = monitor.kinds(job)
        journal.open("direct")

    assert shown_while_waiting == ["received"]
    if pool != "solo":  # Its events leave only between jobs.
        monitor.wait_for(job, states.STARTED)
    journal.open("go")

    shown = monitor.wait_for(job, states.SUCCESS)
    assert monitor.kinds(job) == ["received", "started", "succeeded"]
    assert shown.received < shown.started < shown.succeeded
    assert "ignored" not in celery_setup.logs()


@pytest.mark.core
@pytest.mark.settings(small_line=True)
def test_inspect_shows_waiters_with_and_without_their_bodies(celery_setup, redis_server):
    journal.open("go")
    with hold("account:7"):
        jobs = [in_line(celery_setup, sync.delay(7, page)) for page in range(6)]
        wait_for_tickets(redis_server.client, 6)

        listed = ask(celery_setup, "reserved")
        (counted,) = ask(celery_setup, "singleton_waiting")
        state, last = ask(celery_setup, "query_task", ids=[jobs[-1].id])[jobs[-1].id]

    assert [each["id"] for each in listed] == [job.id for job in jobs[:4]]
    assert [each["args"] for each in listed] == [[7, 0], [7, 1], None, None]
    assert {(each["name"], each["waits_for"]) for each in [*listed, last]} == {(sync.name, ACCOUNT)}
    assert state == "reserved"
    assert counted.pop("oldest") >= listed[0]["waited"] > listed[-1]["waited"] > 0
    assert counted == {"task": sync.name, "waits_for": ACCOUNT, "count": 6}
    for job in jobs:
        job.get(TIMEOUT)
    assert ask(celery_setup, "singleton_waiting") == []

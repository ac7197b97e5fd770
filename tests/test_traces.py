"""What OpenTelemetry's own SDK and Celery instrumentation record."""

import pytest

from celery_singleton_lock import hold
from tests.support import TIMEOUT, journal, wait_until
from tests.support.programs import run_caller

pytestmark = pytest.mark.worker(count=0, concurrency=2)

APP = "tests.support.spans_app"
ACCOUNT = "the lock 'account:{number}'"


def spans(name, count):
    def found():
        return [run.details for run in journal.runs("span") if run.details["name"] == name]

    wait_until(lambda: len(found()) >= count, f"{count} spans of {name}")
    return found()


def ours(span):
    return {k[10:]: v for k, v in span["attributes"].items() if k.startswith("singleton.")}


def linked(span):
    return [(link["context"]["trace_id"], link["context"]["span_id"]) for link in span["links"]]


def position(span):
    return span["context"]["trace_id"], span["context"]["span_id"]


def test_a_span_says_how_long_its_job_waited_and_for_which_template(celery_setup):
    celery_setup.start_worker(app=f"{APP}:app")
    journal.open("go")
    with hold("account:secret"):
        run_caller(celery_setup, APP, "sync", "secret")
        celery_setup.wait_for_record("waiting")

    (ran,) = spans("run/sync", 1)

    facts = ours(ran)
    assert 0 < facts.pop("waited") < TIMEOUT
    assert facts == {"waited_for": ACCOUNT, "locks": [ACCOUNT]}
    assert [event["name"] for event in ran["events"]] == ["singleton.lock_acquired"]
    assert "secret" not in str(ran)


def test_merged_calls_link_to_the_run_that_serves_them(celery_setup):
    job, _ = run_caller(celery_setup, APP, "report", "7", "7")
    celery_setup.start_worker(app=f"{APP}:app")
    journal.wait_started("report")
    run_caller(celery_setup, APP, "report", "7")
    follower = celery_setup.app.send_task("report", ["7"])
    celery_setup.wait_for_record("waiting")
    journal.open("go")
    follower.get(TIMEOUT)

    first, while_queued, while_running = spans("request", 3)
    attempts = spans("run/report", 3)
    (ran,) = (span for span in attempts if "waited" in ours(span))
    (followed,) = (span for span in attempts if span["links"])

    assert ours(attempts[0]) == {"waits_for": "its job"}  # The follower's first.
    assert linked(first) == []
    assert linked(while_queued) == [position(first)]
    assert position(ran)[0] == position(first)[0]
    assert linked(while_running) == linked(followed) == [position(ran)]
    (event,) = while_running["events"]
    assert (event["name"], ours(event)) == ("singleton.merged", {"into": job})


def test_a_lost_lock_is_an_event_also_if_the_job_retries(celery_setup):
    celery_setup.start_worker(app=f"{APP}:app")

    celery_setup.app.send_task("hung").get(TIMEOUT)

    (event,) = (event for span in spans("run/hung", 2) for event in span["events"])
    assert event["name"] == "singleton.lock_lost"
    assert "max_hold" in ours(event)["reason"]

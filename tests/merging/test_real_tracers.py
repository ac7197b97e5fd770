"""Sentry and OpenTelemetry give every call other headers. Duplicates still join at no cost."""

import pytest

from tests.support import TIMEOUT, journal
from tests.support.deliveries import wait_until_settled
from tests.support.lines import LONG_TTL
from tests.support.programs import run_caller

pytestmark = [
    pytest.mark.settings(singleton_lock_ttl=LONG_TTL),
    pytest.mark.worker(count=0, concurrency=2),
]

APP = "tests.support.traced_app"
TRACE_HEADERS = {"sentry": "sentry-trace", "opentelemetry": "traceparent"}
DUPLICATES = 20


@pytest.fixture(params=TRACE_HEADERS)
def tracer(request, monkeypatch):
    monkeypatch.setenv("TEST_TRACER", request.param)
    return request.param


def test_duplicates_join_in_one_round_trip_and_tenants_stay_apart(
    celery_setup, redis_server, tracer
):
    north, *duplicates, south = run_caller(
        celery_setup, APP, "north", *["north"] * DUPLICATES, "south"
    )

    assert duplicates == [north] * DUPLICATES
    headers = [message["headers"] for message in celery_setup.queued()]
    assert [each["tenant"] for each in headers] == ["north", "south"]
    assert len({each[TRACE_HEADERS[tracer]] for each in headers}) == 2
    stats = redis_server.client.info("commandstats")
    scripts = sum(stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("eval", "evalsha"))
    assert DUPLICATES <= scripts < 2 * DUPLICATES

    # One tenant waits for the other, and both retry. Neither may lose its header on the way.
    celery_setup.start_worker(app=f"{APP}:app")
    celery_setup.wait_for_record("waiting")
    journal.open("go")

    results = map(celery_setup.app.AsyncResult, (north, south))
    assert [result.get(TIMEOUT) for result in results] == ["north", "south"]
    wait_until_settled(redis_server)
    tenants = sorted(run.details["tenant"] for run in journal.runs("report"))
    assert tenants == ["north", "north", "south", "south"]
    assert [each for each in celery_setup.records("header") if "tenant" not in each.message] == []

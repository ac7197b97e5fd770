"""tenant-schemas-celery, on PostgreSQL: each tenant's calls run in that tenant's schema."""

import json

import pytest

from harness import Beat
from harness.postgres import Postgres, find_postgres
from tests.support import TIMEOUT, journal, need, wait_until
from tests.support.deliveries import wait_until_settled
from tests.support.lines import LONG_TTL
from tests.support.programs import run_caller

pytestmark = [
    pytest.mark.settings(singleton_lock_ttl=LONG_TTL, imports=[]),
    pytest.mark.worker(count=0, concurrency=2),
]

PROJECT = "tests.support.tenants.app"
SCHEDULER = "tenant_schemas_celery.scheduler:TenantAwareScheduler"
BOTH = ["north shop", "south shop"]


@pytest.fixture
def database():
    need(find_postgres() or "postgres")
    with Postgres() as server:
        yield server


def shops(label):
    return sorted(run.details["shop"] for run in journal.runs(label))


# One test, because the database and Django take seconds to start.
def test_calls_and_beat_ticks_run_once_for_each_tenant(
    celery_setup, redis_server, database, monkeypatch
):
    app, launcher = celery_setup.app, celery_setup.launcher
    with monkeypatch.context() as patch:  # Not for this process's app, which would set up Django.
        app.finalize()
        patch.setenv("TEST_DATABASE", json.dumps({"HOST": database.host, "PORT": database.port}))
        patch.setenv("DJANGO_SETTINGS_MODULE", "tests.support.tenants.settings")
        north, south, north_again = run_caller(celery_setup, PROJECT, "north", "south", "north")
        celery_setup.start_worker(app=f"{PROJECT}:app", wait=False)
        schedule = {"beat_schedule": {"tick": {"task": "tick", "schedule": 0.3}}}
        beat = Beat(
            f"{PROJECT}:app", env=launcher.environment(schedule), args=["--scheduler", SCHEDULER]
        )
        launcher.processes.append(beat)
        beat.start()

    # While the first tick's run waits at its gate, every later tick has a job to join.
    journal.wait_started("tick")
    sent = beat.logs().count("Sending due task")
    wait_until(lambda: beat.logs().count("Sending due task") >= sent + 3, "three more ticks")
    beat.stop()
    journal.open("go")
    wait_until(lambda: len(journal.ended("tick")) >= 2, "a tick of each tenant to run")
    wait_until_settled(redis_server)
    assert shops("tick") == BOTH
    assert journal.max_overlap("tick") == 1

    assert north_again == north
    for task in ("flaky", "report"):
        assert [app.AsyncResult(ids[task]).get(TIMEOUT) for ids in (north, south)] == BOTH
    assert shops("flaky") == sorted(BOTH * 2)
    assert shops("report") == BOTH
    assert "Traceback" not in celery_setup.logs()

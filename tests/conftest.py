"""Ends each test with the check for leaked keys, and adds logs to the report of a failure."""

import os

import pytest

from harness import Journal
from tests.support import journal, short_lease
from tests.support.brokers import *  # noqa: F403
from tests.support.fixtures import *  # noqa: F403  (here, they override pytest-celery's)
from tests.support.leaks import check_for_leaks

LOG_LINES = 150


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "first_install: the test's Redis starts empty, instead of with an old epoch"
    )


def pytest_collection_modifyitems(items):
    markers = {
        # A limit that lands on some lines leaves a lock that only the end of its lease frees.
        "test_the_body_gets_its_limit_and_no_lock_outlives_it": short_lease,
        # Redis says "read only" because the epoch has yet to be written.
        "test_a_replica_is_a_fault": pytest.mark.first_install,
    }
    for item in items:
        if marker := markers.get(item.originalname):
            item.add_marker(marker)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    # A hook, not a fixture: it has to run after a test that passed, while its workers still live.
    result = yield
    fixtures = getattr(item, "funcargs", {})
    servers = [fixtures[name] for name in ("redis_server", "lock_server") if name in fixtures]
    if servers and not item.get_closest_marker("leaves_keys"):
        journal.open_all()
        check_for_leaks([server.client for server in servers if server.alive])
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for process in item.launcher.processes if hasattr(item, "launcher") else []:
            tail = process.logs().splitlines()[-LOG_LINES:]
            report.sections.append((f"log of {process.name}", "\n".join(tail)))
        if Journal.VARIABLE in os.environ and (runs := journal.runs()):
            report.sections.append(("journal", "\n".join(map(str, runs[-LOG_LINES:]))))
    return report

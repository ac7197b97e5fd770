"""Ends each test with the checks for leaked keys and for connections to unknown addresses, and adds
logs to the report of a failure."""

import gc
import os

import pytest

from harness import Journal, network_guard

network_guard.enforce()  # First, because the fork server copies the environment on import.

from tests.support import journal  # noqa: E402
from tests.support.brokers import *  # noqa: E402, F403
from tests.support.fixtures import *  # noqa: E402, F403  (here, they override pytest-celery's)
from tests.support.leaks import check_for_leaks  # noqa: E402

LOG_LINES = 150


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "first_install: the test's Redis starts empty, instead of with an old epoch"
    )


def pytest_collection_finish():
    # A full collection of all that has been imported would stop every proxy, heartbeat and test of
    # this process, for half a second on a busy machine.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_unknown_address():
    yield
    assert not network_guard.take_refusals()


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

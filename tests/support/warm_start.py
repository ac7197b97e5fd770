"""Most of a worker's start goes on imports, so a test's worker is forked with them done."""

import os

from harness import ForkServer, Journal, Process
from harness.binaries import ROOT
from harness.celery_processes import ENVIRONMENT
from tests.support.apps import SETTINGS_VARIABLE
from tests.support.records import RECORDS_VARIABLE

#: Not the library, nor ``celery.bin.celery``, which loads it: each worker imports that for itself.
MODULES = [
    "celery.app.amqp",
    "celery.app.control",
    "celery.app.log",
    "celery.apps.worker",
    "celery.backends.redis",
    "celery.bin.amqp",
    "celery.bin.worker",
    "celery.concurrency.prefork",
    "celery.concurrency.thread",
    "celery.events.state",
    "celery.worker.autoscale",
    "celery.worker.components",
    "celery.worker.consumer",
    "celery.worker.strategy",
    "click_didyoumean",
    "click_plugins",
    "kombu.transport.pyamqp",
    "kombu.transport.redis",
    "pytest",
]

#: Variables that differ from test to test, and that none of those modules reads on import.
_READ_LATER = (Journal.VARIABLE, SETTINGS_VARIABLE, RECORDS_VARIABLE, "PYTEST_")

#: These pools patch the standard library, which has to happen before anything is imported.
_GREEN = {"--pool=gevent", "--pool=eventlet"}

fork_server = ForkServer(MODULES, os.environ | ENVIRONMENT)


def can_fork(process: Process) -> bool:
    """Whether a fork would be the same as a new interpreter."""
    same_environment = _read_early(os.environ | process.env) == _read_early(fork_server.env)
    return same_environment and process.cwd == ROOT and _GREEN.isdisjoint(process.command)


def _read_early(env: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(_READ_LATER)}

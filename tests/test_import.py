"""Importing the package changes nothing in Celery but what is listed here, and it warns if
the other libraries are not as a caller's patches expect."""

import json
import logging
import subprocess
import sys
import threading

import pytest
from celery import signals
from celery.result import ResultSet

from celery_singleton_lock import installation
from harness.binaries import ROOT
from tests.support import TIMEOUT

pytestmark = pytest.mark.core

#: Each change, and why a process that is not a worker has it.
AT_IMPORT = {
    "celery.result.ResultSet.join_native": "a caller's group may have results that share an id",
    "signal beat_init": "beat is a caller, and Celery 5.5 does not mark its calls",
    "signal worker_init": "it installs the worker's side when a worker starts",
    "signal worker_process_init": "it does the same in a spawned child, which gets no worker_init",
    "celery.worker.control.Panel.data": "has the command singleton_waiting",
    "celery.worker.control.Panel.meta": "'celery inspect' refuses a command that is not in here",
}


def changes_after(code):
    """Runs the code in a fresh interpreter, and returns what it changed in other libraries."""
    command = [sys.executable, "-m", "tests.support.changes_to_celery", code]
    return json.loads(subprocess.check_output(command, cwd=ROOT, timeout=TIMEOUT * 3))


def test_the_import_and_a_singleton_task_change_only_what_is_listed():
    code = """
import celery_singleton_lock.testing
from celery_singleton_lock import SingletonTask

app = celery.Celery(set_as_current=False)

@app.task(base=SingletonTask, shared=False, name="job")
def job():
    pass

assert "job" in app.tasks
assert not [name for name in app.tasks if "singleton" in name]
"""
    assert changes_after(code) == sorted(AT_IMPORT)


def test_each_kind_of_change_is_noticed():
    code = """
import logging, threading
celery.Task.replace = print
celery.signals.task_postrun.connect(lambda **_: None, weak=False)
celery.shared_task(lambda: None)
logging.getLogger("celery.app.trace").addFilter(bool)
threading.Thread(target=threading.Event().wait, daemon=True).start()
"""
    assert changes_after(code) == [
        "celery._state._on_app_finalizers",
        "celery.app.task.Task.replace",
        "logger celery.app.trace",
        "signal task_postrun",
        "threads",
    ]


def test_apply_installs_only_the_receiver_that_releases_its_locks():
    code = """
from celery.exceptions import Ignore
from celery_singleton_lock import SingletonTask
from celery_singleton_lock.testing import SingletonLocks

app = celery.Celery(set_as_current=False, broker="memory://")

@app.task(base=SingletonTask, shared=False, name="job")
def job():
    raise Ignore  # So Celery calls no after_return.

with SingletonLocks():
    assert job.apply().state == "IGNORED"
    assert not hasattr(job, "lease")
"""
    changes = [name for name in changes_after(code) if name.startswith(("signal ", "logger "))]

    assert set(changes) - set(AT_IMPORT) == {"signal task_postrun"}


@pytest.fixture
def install_again(monkeypatch, caplog):
    """Returns the warnings of a second installation, whose changes are undone afterwards."""
    monkeypatch.setattr(ResultSet, "join_native", ResultSet.join_native)
    for signal in (signals.worker_init, signals.worker_process_init):
        monkeypatch.setattr(signal, "receivers", [])

    def install():
        with caplog.at_level(logging.WARNING):
            installation.install()
        # An earlier test's background threads may still warn that their Redis is gone.
        return [record for record in caplog.records if record.thread == threading.get_ident()]

    return install


def test_every_callers_patch_fits_the_installed_libraries(install_again):
    assert install_again() == []


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ("celery.result.ResultSet.join_native", "ResultSet.join_native"),
        ("celery.app.base.Celery._task_from_fun", "the task decorator"),
        ("celery._state._tls", "the current app"),
        ("celery.app.routes.MapRoute.__init__", "the task router"),
        ("redis.connection.Connection.__init__", "redis-py's socket"),
    ],
)
def test_a_changed_library_gets_one_warning(install_again, monkeypatch, changed, named):
    with monkeypatch.context() as change:
        change.setattr(changed, lambda self, other=None: None)
        (warning,) = install_again()

    assert (warning.action, warning.patches) == ("unsupported", [named])

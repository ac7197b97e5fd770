"""Importing the package changes nothing in Celery but what is listed here."""

import json
import subprocess
import sys

import pytest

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

"""The tasks that both versions run. They may use only what the released version offers.

Each takes a ``key``, which names its job or its lock, and a ``plan``: the name of the call, and
how its body is to behave. A body returns the name of the call that it ran for.
"""

import sys
import time
from pathlib import Path

from celery import current_task, shared_task

from celery_singleton_lock import Lock, SingletonTask
from tests.support import journal

LIMIT = 2


def loaded_from():
    """The directory of the package in this process. Two would mean a mixture of versions."""
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("celery_singleton_")]
    files = [m.__file__ for m in modules if hasattr(m, "__file__")]  # A name for pickles has none.
    directories = {str(Path(file).resolve()).rpartition("celery_singleton_")[0] for file in files}
    (directory,) = directories
    return f"{directory}celery_singleton_lock"


def work(key, plan, lease=None):
    worker = current_task.request.hostname if current_task else None
    with journal.record(key, lease=lease, call=plan["call"], worker=worker, code=loaded_from()):
        if "gate" in plan:
            journal.wait_at(plan["gate"])
        time.sleep(plan.get("seconds", 0))
    return plan["call"]


def task_named(name, **options):
    if options.get("on_duplicate") != "allow":
        options["unique_on"] = ["key"]

    def body(self, key, plan):
        value = work(key, plan)
        if "retry" in plan and not self.request.retries:
            raise self.retry(**plan["retry"])
        return value

    return shared_task(name=name, base=SingletonTask, bind=True, **options)(body)


TASKS = {
    name: task_named(name, **options)
    for name, options in {
        "join": {},
        "raise": {"on_duplicate": "raise"},
        "rerun": {"on_duplicate": "rerun"},
        "latest": {"on_duplicate": "latest"},
        "wait": {"on_duplicate": "wait"},
        "interval": {"min_interval": 600},
        "write": {"on_duplicate": "allow", "locks": ["{key}"]},
        "pair": {"on_duplicate": "allow", "locks": ["{key}", "common"]},
        "read": {"on_duplicate": "allow", "locks": [Lock("{key}", shared=True)]},
        "limited": {"on_duplicate": "allow", "locks": [Lock("{key}", limit=LIMIT)]},
    }.items()
}


@shared_task(name="tail", base=SingletonTask)
def tail(value):
    return f"after {value}"

"""One set of tasks, defined on the real celery-once and celery-singleton or on the drop-ins.

A task's name is its library's and its kind, such as "once.plain". Each takes a ``job``, which makes
its key, and a ``plan`` for its body, which does not.
"""

import os
import signal
from importlib import import_module

from celery.exceptions import Ignore, Reject

from tests.support import journal

LIBRARIES = ("once", "singleton")
#: "old" is the real packages, and "new" the drop-ins.
SIDES = ("old", "new")


def module_of(side, name):
    return import_module(name if side == "old" else f"celery_singleton_lock.drop_in.{name}")


def base_of(side, library):
    module = module_of(side, f"celery_{library}")
    return module.QueueOnce if library == "once" else module.Singleton


def once_setting(url, **settings):
    return {"backend": "celery_once.backends.Redis", "settings": {"url": url, **settings}}


def body(self, job, plan=None):
    plan, retries = plan or {}, self.request.retries
    if plan.get("ignores_sigterm"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    side = "new" if hasattr(self, "lease") else "old"
    journal.work(str(job), gate=plan.get("gate"), side=side)
    if retries < len(jobs := plan.get("retry_as", ())):
        raise self.retry(args=[jobs[retries], plan], countdown=0)
    if plan.get("then") == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if error := {"fail": ValueError, "ignore": Ignore, "reject": Reject}.get(plan.get("then")):
        raise error
    return job


def define(app, side):
    def task(library, kind, **options):
        name, base = f"{library}.{kind}", base_of(side, library)
        app.task(name=name, base=base, bind=True, shared=False, lazy=False, **options)(body)

    task("once", "plain", once={"keys": ["job"]})
    task("once", "timeout", once={"keys": ["job"], "timeout": 600})
    task("once", "early", once={"keys": ["job"], "unlock_before_run": True})
    task("once", "quiet", once={"keys": ["job"]}, after_return=lambda *_: None)
    task("singleton", "plain", unique_on="job", raise_on_duplicate=True)
    task("singleton", "joins", unique_on="job")
    task("singleton", "timeout", unique_on="job", raise_on_duplicate=True, lock_expiry=600)
    task("singleton", "quiet", unique_on="job", raise_on_duplicate=True, on_success=lambda *_: None)
    for kind in ("left", "right"):  # Two tasks with one key.
        task("once", kind, get_key=lambda self, args, kwargs: f"qo_both_{args[0]}")
        task(
            "singleton",
            kind,
            raise_on_duplicate=True,
            generate_lock=lambda self, name, args, kwargs: f"SINGLETONLOCK_both_{args[0]}",
        )

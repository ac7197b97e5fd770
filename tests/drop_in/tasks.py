"""One set of tasks, defined on the real celery-once and celery-singleton or on the drop-ins.

A task's name is its library's and its kind, such as "once.plain". Each takes a ``job``, which makes
its key, and a ``plan`` for its body, which does not.
"""

import contextlib
import ctypes
import os
import signal
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path

from celery.exceptions import Ignore, Reject

from tests.support import TIMEOUT, journal

LIBRARIES = ("once", "singleton")
#: "old" is the real packages, and "new" the drop-ins.
SIDES = ("old", "new")

_site = ContextVar("site")


@contextlib.contextmanager
def app_context():
    """Stands for Flask's. The key of "once.context" cannot be worked out without it."""
    token = _site.set("site")
    try:
        yield
    finally:
        _site.reset(token)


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
    side = "new" if hasattr(self, "singleton_key_of") else "old"
    if plan.get("releases"):
        _release(self, job)
    if plan.get("retries_first"):
        self.retry(countdown=0, queue="nobody", throw=False)
    with journal.record(str(job), side=side):
        if pipe := plan.get("holds_gil_at"):  # It blocks until the named pipe has a writer.
            os.close(ctypes.PyDLL(None).open(os.fsencode(pipe), os.O_RDONLY))
        if gate := plan.get("spins_until"):  # It never yields to another greenlet.
            while not Path(gate).exists():
                ctypes.CDLL(None).usleep(10_000)
        if gate := plan.get("gate"):
            journal.wait_at(gate)
    if plan.get("then") == "replace":
        raise self.replace(self.app.signature("step", [f"{job} step"], queue=side))
    if plan.get("then") == "call again":
        return self.apply_async([job], queue=side).get(TIMEOUT, disable_sync_subtasks=False)
    if retries < len(jobs := plan.get("retry_as", ())):
        raise self.retry(args=[jobs[retries], plan], countdown=0)
    if plan.get("then") == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if error := {"fail": ValueError, "ignore": Ignore, "reject": Reject}.get(plan.get("then")):
        raise error
    return job


def _release(task, job):
    if task.name.startswith("once"):
        task.once_backend.clear_lock(task.get_key([job], {}))
    else:
        task.release_lock([job])


def _once_subclasses(side):
    class StoresOne(module_of(side, "celery_once.backends").Redis):
        def raise_or_lock(self, key, timeout):
            if not self.redis.set(key, "1", nx=True, ex=timeout):
                raise module_of(side, "celery_once").AlreadyQueued(self.redis.ttl(key))

    class OwnBackend(base_of(side, "once")):
        @property
        def once_backend(self):
            return StoresOne(self.once_config["settings"])

    class InContext(base_of(side, "once")):
        def __call__(self, *args, **kwargs):
            with app_context():
                return super().__call__(*args, **kwargs)

        def after_return(self, *args):
            with app_context():
                super().after_return(*args)

        def get_key(self, args=None, kwargs=None):
            return super().get_key(args, kwargs) + _site.get()

    return {"backend": OwnBackend, "context": InContext}


def define(app, side):
    def task(library, kind, **options):
        name, base = f"{library}.{kind}", options.pop("base", base_of(side, library))
        app.task(name=name, base=base, bind=True, shared=False, lazy=False, **options)(body)

    task("once", "plain", once={"keys": ["job"]})
    task("once", "timeout", once={"keys": ["job"], "timeout": 600})
    task("once", "early", once={"keys": ["job"], "unlock_before_run": True})
    task("once", "quiet", once={"keys": ["job"]}, after_return=lambda *_: None)
    task("singleton", "plain", unique_on="job", raise_on_duplicate=True)
    task("singleton", "joins", unique_on="job")
    task("singleton", "timeout", unique_on="job", raise_on_duplicate=True, lock_expiry=600)
    task("singleton", "quiet", unique_on="job", raise_on_duplicate=True, on_success=lambda *_: None)
    task("once", "late", once={"keys": ["job"]}, acks_late=True)
    task("singleton", "late", unique_on="job", raise_on_duplicate=True, acks_late=True)
    for kind, base in _once_subclasses(side).items():
        task("once", kind, base=base, once={"keys": ["job"]})
    app.task(name="step", bind=True, shared=False, lazy=False)(body)
    for kind in ("left", "right"):  # Two tasks with one key.
        task("once", kind, get_key=lambda self, args, kwargs: f"qo_both_{args[0]}")
        task(
            "singleton",
            kind,
            raise_on_duplicate=True,
            generate_lock=lambda self, name, args, kwargs: f"SINGLETONLOCK_both_{args[0]}",
        )

"""The app under test: a task for each policy and kind of lock, all with one body.

Each takes a ``plan``: the call's number, its kind, its job, and how its body is to behave.
"""

import asyncio
import contextlib
import math
import os
import time
import uuid
from pathlib import Path

from celery import signals

import celery_singleton_lock
from celery_singleton_lock import (
    JobReplaced,
    Lease,
    Lock,
    LockLost,
    LockUnavailable,
    SingletonTask,
    hold,
)
from celery_singleton_lock.signals import call_merged, lock_lost
from chaos import counter
from chaos.log import NODE, record
from chaos.ordinary import LATE, app
from chaos.scenario import DEBOUNCE, LOCK_WAIT, MAX_HOLD, MIN_INTERVAL, STEP

POOL_LIMIT = 2
#: Starts a second, of all "rated" jobs together.
RATE = 4
READER = 1_000_000
#: The header that names a call's tenant.
TENANT = "tenant"
_IN_THIS_TREE = Path(celery_singleton_lock.__file__).parents[1].samefile(Path(__file__).parents[1])
VERSION = "current" if _IN_THIS_TREE else Path.cwd().name.partition("-")[0]


class Failed(Exception):
    """A run that went wrong by plan, or was fenced off. Its argument names the run."""


def singleton(**options):
    if options.get("on_duplicate") != "allow":
        options["unique_on"] = ["key"]
    return app.task(base=SingletonTask, bind=True, **options)


@singleton()
def join(self, key, plan):
    return work(self, self.lease, plan, {plan["job"]: 1})


@singleton(autoretry_for=(Failed, LockLost), max_retries=None, default_retry_delay=0.3, **LATE)
def retry(self, key, plan):
    return work(self, self.lease, plan, {plan["job"]: 1})


@singleton(on_duplicate="raise")
def refuse(self, key, plan):
    return work(self, self.lease, plan, {plan["job"]: 1})


@singleton(on_duplicate="rerun", locks=["account-{key}"], **LATE)
def rerun(self, key, plan):
    return work(self, self.lease, plan, {plan["job"]: 1, f"account-{key}": 1})


@singleton(on_duplicate="latest")
def latest(self, key, plan):
    return work(self, self.lease, plan, {plan["job"]: 1})


@singleton(on_duplicate="wait", on_lock_lost="continue")
def wait(self, key, plan):
    return work(self, self.lease, plan, {plan["job"]: 1})


@singleton(on_duplicate="allow", locks=["account-{key}", "account-{other}"])
def transfer(self, key, other, plan):
    return work(self, self.lease, plan, {f"account-{key}": 1, f"account-{other}": 1})


@singleton(on_duplicate="allow", locks=[Lock("account-{key}", shared=True)])
def audit(self, key, plan):
    return work(self, self.lease, plan, {f"account-{key}": READER})


@singleton(on_duplicate="allow", locks=[Lock("pool", limit=POOL_LIMIT)], **LATE)
def limited(self, key, plan):
    return work(self, self.lease, plan, {"pool": POOL_LIMIT})


@singleton(on_duplicate="allow", locks=[Lock("api", rate=RATE)], **LATE)
def rated(self, key, plan):
    return work(self, self.lease, plan, {"api": READER}, gap=1 / RATE)


@singleton(on_duplicate="allow", locks=["account-{key}"], lock_wait=LOCK_WAIT)
def impatient(self, key, plan):
    return work(self, self.lease, plan, {f"account-{key}": 1})


@singleton(on_duplicate="restart")
def restart(self, key, plan):
    return _work_until_stopped(self, plan, {plan["job"]: 1})


@singleton(locks=["account-{key}"])
def cancelled(self, key, plan):
    return _work_until_stopped(self, plan, {plan["job"]: 1, f"account-{key}": 1})


def _work_until_stopped(task, plan: dict, limits: dict[str, int]) -> str:
    run, lease = _new_run(), task.lease
    try:
        return work(task, lease, plan, limits, run=run)
    except JobReplaced:
        record("restarted", run=run)
        with contextlib.suppress(LockLost):
            _clean_up(lease, run)
        raise


def _clean_up(lease: Lease, run: str) -> None:
    """As a slow ``finally`` block. The successor must wait for that too."""
    try:
        time.sleep(4 * STEP)
    except JobReplaced:
        record("stopped_again", run=run)
    before = time.monotonic()
    try:
        lease.check()
    except JobReplaced:  # So it still has its locks.
        record("live", run=run, at=before)


@singleton(on_duplicate="latest", debounce=DEBOUNCE, max_wait=math.inf)
def debounced(self, key, plan):
    return work(self, self.lease, plan, {plan["job"]: 1})


@singleton(on_duplicate="rerun", min_interval=MIN_INTERVAL, **LATE)
def spaced(self, key, plan):
    return work(self, self.lease, plan, {plan["job"]: 1})


@singleton(
    on_duplicate="allow", locks=lambda key: [f"account-{key}", Lock("pool", limit=POOL_LIMIT)]
)
def computed(self, key, plan):
    return work(self, self.lease, plan, {f"account-{key}": 1, "pool": POOL_LIMIT})


@singleton(
    spans_workflow=True,
    max_hold=MAX_HOLD,
    locks=["account-{key}"],
    autoretry_for=(LockLost, LockUnavailable),  # replace() raises these if Redis is away.
    max_retries=None,
    default_retry_delay=0.3,
)
def spanning(self, key, plan):
    """Its workflow has two steps that name its lock, and then an ordinary one."""
    quick = plan | {"steps": 0, "fails": False}
    host = work(self, self.lease, quick, {plan["job"]: 1, f"account-{key}": 1})
    steps = [guest.s(host, host, key, quick), guest.s(host, key, plan)]
    ids = [step.on_error(broke.s(host=host)).freeze().id for step in steps]
    record("workflow", host=host, steps=ids)
    return self.replace(steps[0] | steps[1] | tail.si(host).on_error(broke.s(host=host)))


@singleton(on_duplicate="allow", locks=["account-{key}"])
def guest(self, sender, host, key, plan):
    return work(self, self.lease, plan, {f"account-{key}": 1}, host=host, sender=sender)


@app.task
def broke(request, exc, traceback, host):
    """Celery calls it on the spot, before the errback that frees the host's locks."""
    record("broke", host=host, id=request.id, error=type(exc).__name__)


@app.task(bind=True, **LATE)
def held(self, key, plan):
    # Greenlets share a thread, and a thread can run only one event loop.
    if plan["kind"] == "awaited" and os.environ[NODE] != "gevent":
        return asyncio.run(_awaited(self, f"account-{key}", plan))
    with hold(f"account-{key}", wait=2) as lease:
        return work(self, lease, plan, {f"account-{key}": 1})


async def _awaited(task, name: str, plan: dict) -> str:
    """A rival is cancelled first, as it asks, waits or holds. It must leave nothing held."""

    async def rival() -> None:
        async with hold(name, app=app):
            await asyncio.Event().wait()

    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(rival(), 0.001 * 2 ** (plan["call"] % 7))
    async with hold(name, wait=2, app=app) as lease:
        return work(task, lease, plan, {name: 1})


@app.task(**LATE)
def tail(run):
    return run


def work(task, lease: Lease, plan: dict, limits: dict[str, int], run: str = "", **facts) -> str:
    """A slow read-modify-write of each resource that it should have alone. Returns the run's name.

    ``limits`` says how many holders each resource admits. It repeats the task's options, so that
    the checker does not learn them from the package. ``facts`` are more fields of its ``Run``.
    """
    run, fence, request = run or _new_run(), lease.fence, task.request
    about = {"call": plan["call"], "job": plan["job"], "id": request.id, "retries": request.retries}
    about |= {"version": VERSION, "tenant": request.get(TENANT), **facts}
    record("start", run=run, fence=fence, limits=limits, seconds=plan["steps"] * STEP, **about)
    try:
        _check(lease, run)
        values = {name: counter.read(name, fence, run) for name in limits if limits[name] == 1}
        for _ in range(plan["steps"]):
            time.sleep(STEP)
            if plan["careful"]:  # Otherwise, after a pause, only the fence guards the writes.
                _check(lease, run)
        for name, value in values.items():
            counter.write(name, fence, run, value + 1)
    except counter.FencedOff:
        record("fenced", run=run)
        _check(lease, run)
        raise Failed(run) from None
    _check(lease, run)
    record("end", run=run)
    if plan["fails"] and not request.retries:
        raise Failed(run)
    return run


def _new_run() -> str:
    return uuid.uuid4().hex[:12]


def _check(lease: Lease, run: str) -> None:
    before = time.monotonic()  # A pause may follow the check, so a later time proves nothing.
    lease.check()
    record("live", run=run, at=before)


@lock_lost.connect
def _lost(task_id, reason, **_):
    record("lost", id=task_id, reason=reason)


@call_merged.connect
def _merged(task_id, into, **_):
    record("merged", id=task_id, into=into)


@signals.task_failure.connect
def _failed(sender, task_id, exception, **_):
    if sender.name == impatient.name and isinstance(exception, LockUnavailable):
        record("gave_up", id=task_id)


@signals.task_postrun.connect
def _stored(task, task_id, state, **_):
    if not task.ignore_result:
        record("stored", id=task_id, state=state)

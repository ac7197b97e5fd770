"""``before_start`` and ``after_return`` belong to a run, and Celery's signals to a delivery."""

import pytest
from celery import Task, shared_task, signals, states
from celery.exceptions import Ignore, TaskRevokedError, TimeLimitExceeded
from celery.worker.request import Request

from celery_singleton_lock import SingletonTask, hold
from tests.support import TIMEOUT, journal, wait_until
from tests.support.deliveries import wait_in_line, wait_until_settled

pytestmark = pytest.mark.worker(concurrency=2)

#: From 5.7 on, Celery calls ``after_return`` at a hard time limit.
CALLS_HOOKS_AT_A_TIME_LIMIT = "after_return" in Request.on_timeout.__code__.co_names


def note(task, label, task_id, **details):
    journal.work(label, id=task_id, has_locks=hasattr(task, "lease"), **details)


def story(result):
    """What was called for that id, in order. Capitals mark what ran under the locks."""
    steps = [run for run in journal.ended() if run.details.get("id") == result.id]
    return [run.label.upper() if run.details["has_locks"] else run.label for run in steps]


def wait_for_story(result, *expected):
    wait_until(lambda: story(result) == list(expected), lambda: f"{expected}: {story(result)}")


class Hooks(Task):
    """None of them calls ``super()``."""

    def before_start(self, task_id, args, kwargs):
        note(self, "before_start", task_id)

    def on_success(self, retval, task_id, args, kwargs):
        note(self, "on_success", task_id)

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note(self, "on_failure", task_id)

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        note(self, "on_retry", task_id)

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        note(self, "after_return", task_id, status=status, error=type(retval).__name__)


class Hooked(SingletonTask, Hooks):
    pass


@signals.task_prerun.connect
def on_prerun(task, task_id, **_):
    if task.request.get("traced"):
        note(task, "prerun", task_id)
        journal.wait_at(task.request.get("traced"))


@signals.task_postrun.connect
def on_postrun(task, task_id, **_):
    if task.request.get("traced"):
        note(task, "postrun", task_id)


def work(task, gate=None, then=None):
    note(task, "body", task.request.id)
    if gate:
        journal.wait_at(gate)
    if then == "retry" and not task.request.retries:
        raise task.retry(countdown=0)
    if then in ("fail", "ignore"):
        raise {"fail": KeyError("no"), "ignore": Ignore()}[then]
    return "done"


def define(name, **options):
    return shared_task(base=Hooked, bind=True, name=f"{__name__}.{name}", **options)(work)


join = define("join")
rerun = define("rerun", on_duplicate="rerun")
latest = define("latest", on_duplicate="latest", unique_on=[])
restart = define("restart", on_duplicate="restart", unique_on=[])
late = define("late", acks_late=True)
limited = define("limited", time_limit=2, locks=["account"])

RUN = ("BEFORE_START", "BODY", "ON_SUCCESS", "AFTER_RETURN")


class NeedsItsSetUp(SingletonTask):
    def before_start(self, task_id, args, kwargs):
        self.request.session = "open"

    def on_success(self, retval, task_id, args, kwargs):
        assert self.request.session

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        assert self.request.session


needs_its_set_up = shared_task(base=NeedsItsSetUp, bind=True, name="needs its set-up")(work)


@shared_task
def alert(request, exc, traceback):
    journal.work("alert", error=type(exc).__name__)


@pytest.mark.core
def test_only_a_run_is_set_up_and_cleaned_up(celery_setup, redis_server):
    first = rerun.delay("go")
    wait_for_story(first, *RUN[:2])
    waiter = rerun.delay("go")
    wait_in_line(celery_setup, waiter)
    follower = rerun.apply_async(["go"], task_id="follower")
    wait_in_line(celery_setup, follower)
    replaced, newest = (latest.apply_async(countdown=1) for _ in range(2))
    assert story(waiter) == story(follower) == []

    journal.open("go")
    wait_until_settled(redis_server)

    for result in (first, waiter, newest):
        wait_for_story(result, *RUN)
    assert [label.lower() for label in story(follower)] == ["on_success"]
    assert story(replaced) == []
    ids = [run.details["id"] for run in journal.runs() if run.details["id"] in (first, waiter)]
    assert ids == [first.id] * 4 + [waiter.id] * 4


@pytest.mark.core
def test_each_way_that_a_run_ends_has_the_hooks_that_celery_gives_it(celery_setup):
    failed, ignored, retried = (join.delay(then=then) for then in ("fail", "ignore", "retry"))

    wait_for_story(failed, "BEFORE_START", "BODY", "ON_FAILURE", "AFTER_RETURN")
    wait_for_story(retried, "BEFORE_START", "BODY", "ON_RETRY", *RUN)
    wait_for_story(ignored, "BEFORE_START", "BODY")


def test_a_run_that_is_restarted_is_cleaned_up_before_the_next_is_set_up(celery_setup):
    stopped = restart.delay("never")
    wait_for_story(stopped, *RUN[:2])

    wait_for_story(restart.delay(), *RUN)

    assert story(stopped) == ["BEFORE_START", "BODY", "AFTER_RETURN"]
    clean_up, set_up = journal.runs("after_return")[0], journal.runs("before_start")[1]
    assert clean_up.end < set_up.start
    assert clean_up.details["status"] == states.REVOKED
    assert clean_up.details["error"] == TaskRevokedError.__name__


@pytest.mark.core
def test_prerun_and_postrun_pair_outside_the_locks(celery_setup):
    journal.open("open")
    traced = {"headers": {"traced": "open"}}
    retried, ignored = (join.apply_async([None, then], **traced) for then in ("retry", "ignore"))
    wait_for_story(ignored, "prerun", "BEFORE_START", "BODY", "postrun")
    retried.get(TIMEOUT)
    turns = story(retried).count("prerun")  # A retry that has to wait takes two turns.
    assert turns >= 2
    wait_until(lambda: story(retried).count("postrun") == turns, lambda: str(story(retried)))

    running = join.apply_async(["go"], **traced)
    wait_for_story(running, "prerun", *RUN[:2])
    follower = join.apply_async(["go"], task_id="follower", **traced)
    wait_for_story(follower, "prerun", "postrun")
    journal.open("go")

    wait_for_story(running, "prerun", *RUN, "postrun")
    wait_for_story(follower, "prerun", "postrun", "prerun", "on_success", "postrun")


def test_a_job_that_a_cold_shutdown_stops_in_prerun_runs_on_the_next_worker(celery_setup):
    result = late.apply_async(headers={"traced": "go"})
    wait_for_story(result, "prerun")

    celery_setup.worker.begin_cold_shutdown()
    celery_setup.worker.wait()
    journal.open("go")
    celery_setup.start_worker()

    assert result.get(TIMEOUT) == "done"


@pytest.mark.core
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_at_a_hard_time_limit_only_a_run_is_cleaned_up_and_before_the_release(celery_setup, pool):
    never_started = limited.apply_async([None], headers={"traced": "never"})
    with pytest.raises(TimeLimitExceeded):
        never_started.get(TIMEOUT)
    cut_off = limited.delay("never")
    wait_for_story(cut_off, *RUN[:2])

    with hold("account", app=celery_setup.app):
        cleaned_up = [
            (run.details["id"], run.details["error"]) for run in journal.ended("after_return")
        ]

    is_called = CALLS_HOOKS_AT_A_TIME_LIMIT or pool == "gevent"
    assert cleaned_up == [(cut_off.id, "TimeLimitExceeded")] * is_called
    join.delay().get(TIMEOUT)
    assert [label.lower() for label in story(cut_off)].count("after_return") == is_called


@pytest.mark.core
@pytest.mark.parametrize("then", [None, "fail"])
def test_a_hook_that_needs_its_set_up_leaves_a_follower_the_outcome(celery_setup, then):
    needs_its_set_up.delay("go", then)
    journal.wait_started("body")
    follower = needs_its_set_up.apply_async(["go", then], link_error=alert.s())
    wait_in_line(celery_setup, follower)

    journal.open("go")

    celery_setup.wait_for_record("hook", task_id=follower.id)
    assert repr(follower.get(TIMEOUT, propagate=False)) == ("KeyError('no')" if then else "'done'")
    assert [run.details["error"] for run in journal.runs("alert")] == ["KeyError"] * bool(then)

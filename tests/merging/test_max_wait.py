"""``"latest"`` never starves: a job starts within ``max_wait`` of its oldest unserved call."""

import math
import time
from datetime import timedelta

import pytest
from celery import shared_task

from celery_singleton_lock import ConfigurationError, SingletonTask
from tests.support import TIMEOUT, journal, wait_until
from tests.support.apps import make_app
from tests.support.deliveries import wait_until_settled
from tests.support.lines import LONG_TTL

pytestmark = [pytest.mark.settings(singleton_lock_ttl=LONG_TTL), pytest.mark.worker(concurrency=1)]

LATEST = {"base": SingletonTask, "on_duplicate": "latest", "unique_on": ["label"]}
CALL_EVERY = 0.2
LEAST_DEFAULT = 10


@shared_task(**LATEST)
def by_default(label, edit):
    journal.work(label, edit=edit)


@shared_task(**LATEST, max_wait=2)
def within_two_seconds(label, edit):
    journal.work(label, edit=edit)


@shared_task(**LATEST, max_wait=math.inf)
def only_once_quiet(label, edit):
    journal.work(label, edit=edit)


@shared_task
def filler():
    journal.work("filler", seconds=CALL_EVERY)


class Editor:
    """Calls one job again and again."""

    def __init__(self, task, label, countdown=None):
        self.task, self.label, self.countdown = task, label, countdown
        self.called_at, self.returned_at = [], []

    def call(self):
        self.called_at.append(time.monotonic())
        self.task.apply_async([self.label, len(self.called_at)], countdown=self.countdown)
        self.returned_at.append(time.monotonic())

    def starts(self):
        return [run.start for run in journal.runs(self.label)]

    def pauses(self):
        """The times of the calls that may rightly have run: the last, and any that a slow machine
        has kept the next call from replacing in time."""
        pairs = zip(self.called_at, [*self.returned_at[1:], math.inf], strict=True)
        return [at for at, replaced_by in pairs if replaced_by - at > self.countdown * 0.9]

    def was_held_for(self, seconds):
        earliest = self.called_at[0] + seconds - self.countdown - CALL_EVERY
        return self.starts()[0] >= min(earliest, self.pauses()[0])

    def ended_on_the_newest(self):
        edits = [run.details["edit"] for run in journal.runs(self.label)]
        return edits == sorted(set(edits)) and edits[-1] == len(self.called_at)


def keep_calling(editors, until_run, before_each=lambda: None, is_enough=lambda: True):
    def call_and_look():
        before_each()
        for editor in editors:
            editor.call()
        return all(editor.starts() for editor in until_run) and is_enough()

    def starved():
        return f"more runs than {[(editor.label, len(editor.starts())) for editor in until_run]}"

    wait_until(call_and_look, starved, interval=CALL_EVERY, timeout=TIMEOUT)


def test_steady_calls_put_a_job_off_for_max_wait_and_no_longer(celery_setup, redis_server):
    explicit = Editor(within_two_seconds, "explicit", countdown=0.6)
    least = Editor(by_default, "ten seconds at least", countdown=0.6)
    tenfold = Editor(by_default, "ten times the countdown", countdown=1.3)
    endless = Editor(only_once_quiet, "endless", countdown=0.6)
    editors = [explicit, least, tenfold, endless]

    # One pause in the calls can let all three run long before their max_wait.
    keep_calling(editors, until_run=editors[:3], is_enough=lambda: len(explicit.starts()) >= 4)
    wait_until_settled(redis_server)

    assert explicit.was_held_for(2)
    assert least.was_held_for(LEAST_DEFAULT)
    assert tenfold.was_held_for(13)
    assert endless.was_held_for(math.inf)
    # Each run starts the wait anew: the job has run again and again, but not for every call.
    assert len(explicit.starts()) - len(explicit.pauses()) < len(explicit.called_at) / 3
    assert [editor.label for editor in editors if not editor.ended_on_the_newest()] == []


def test_a_job_runs_although_its_queue_lags_behind_the_calls(celery_setup, redis_server):
    fillers = []

    def keep_the_queue_behind():
        while len(fillers) - len(journal.ended("filler")) < 5:
            fillers.append(filler.delay())

    editors = [Editor(within_two_seconds, "explicit"), Editor(by_default, "default")]

    keep_calling(editors, until_run=editors, before_each=keep_the_queue_behind)
    wait_until_settled(redis_server)

    assert [editor.label for editor in editors if not editor.ended_on_the_newest()] == []


def define(**options):
    app = make_app({"broker_url": "memory://"})

    @app.task(base=SingletonTask, lazy=False, shared=False, **options)
    def save():
        pass

    return save


@pytest.mark.parametrize("value", [5, 0.5, "5", timedelta(minutes=1), math.inf, None], ids=repr)
def test_max_wait_is_a_duration_or_infinite(value):
    assert define(on_duplicate="latest", max_wait=value).max_wait == value


@pytest.mark.parametrize(
    "value", [-1, -math.inf, math.nan, "soon", True, [5], timedelta(seconds=-1)], ids=repr
)
def test_a_wrong_max_wait_fails_when_the_task_is_defined(value):
    with pytest.raises(ConfigurationError, match="max_wait"):
        define(on_duplicate="latest", max_wait=value)


@pytest.mark.parametrize("policy", ["join", "raise", "rerun", "wait"])
def test_max_wait_needs_latest(policy):
    with pytest.raises(ConfigurationError, match=r"max_wait.*latest"):
        define(on_duplicate=policy, max_wait=5)


def test_a_misspelt_max_wait_is_refused():
    with pytest.raises(ConfigurationError, match="max_wait"):
        define(on_duplicate="latest", maxwait=5)

"""Each row of the tables of needs, in the README and the recipes, does what its words say, with its
code as it is printed.

Every story includes equal calls, since those are what a task merges by default.
"""

import asyncio
import itertools
import re

import pytest
from celery import chain, shared_task
from celery.exceptions import TaskRevokedError

from celery_singleton_lock import DuplicateTask, Lock, LockUnavailable, SingletonTask, hold
from celery_singleton_lock.ops import doctor
from celery_singleton_lock.testing import SingletonLocks
from harness import wait_until
from harness.binaries import ROOT
from tests.support import TIMEOUT, journal, short_lease
from tests.support.command_line import cli
from tests.support.deliveries import wait_in_line
from tests.support.stories import values


def rows_of(page):
    table = (ROOT / page).read_text().partition("| you want | add |\n|---|---|\n")[2]
    return [line.strip("| ").split(" | ") for line in table.partition("\n\n")[0].splitlines()]


_CELLS = [*rows_of("README.md"), *rows_of("docs/recipes.md")]
#: Each row's words, without their links, and the pieces of code in it.
ROWS = {
    re.sub(r"\[(.*?)\]\(.*?\)", r"\1", want): re.findall(r"`(.*?)`", add) for want, add in _CELLS
}

#: The words of each row that has a story here.
TOLD = []


def by_plan(customer):
    return [Lock(f"exports:{customer}", limit=2 if customer == "pro" else 1)]


def keywords(code):
    return eval(f"dict({code})", {"Lock": Lock, "by_plan": by_plan})


def code_of(words):
    TOLD.append(words)
    return ROWS.get(words, [""])


def body(self, account_id=7, tenant="a", customer="a", doc_id=1, branch="main", text=""):
    journal.work(self.name, gate=self.name, text=text, at=self.app.now().timestamp())
    return text


def task_of(words, function=body, name=None):
    """A task with the options that the row's first piece of code gives."""
    options = keywords("".join(code_of(words)[:1]))
    return shared_task(name=name or words, base=SingletonTask, bind=True, **options)(function)


def texts(task):
    return [run.details["text"] for run in journal.runs(task.name)]


# On a stopped clock


@pytest.fixture
def clock(app):
    journal.open_all()
    with SingletonLocks() as locks:
        locks.queue_calls(app)
        yield locks


def seconds(task):
    times = [run.details["at"] for run in journal.runs(task.name)]
    return [round(time - times[0], 1) for time in times]


email = task_of("one email for three webhooks")
(AGAIN,) = code_of("to run a job again within its interval")


def test_three_webhooks_give_one_email_which_can_be_sent_again(clock):
    for _ in range(3):
        email.delay()
        clock.advance(600)
    assert len(texts(email)) == 1

    for _ in range(2):
        eval(f"email.{AGAIN.replace('...', '[7]')}")
    clock.advance()
    assert len(texts(email)) == 3


refusing = task_of("an error for a duplicate")


def test_a_duplicate_is_an_error(clock):
    refusing.delay()
    with pytest.raises(DuplicateTask):
        refusing.delay()
    clock.advance()

    assert len(texts(refusing)) == 1


rerun = task_of("one more run after a change")
paced = task_of("a run after each change, but at most one a minute")


def test_changes_give_one_more_run_and_at_most_one_a_minute(clock):
    with clock.running(rerun):
        for _ in range(3):
            rerun.delay()
    for _ in range(3):
        paced.delay()
        clock.advance(10)
    clock.advance(300)

    assert (len(texts(rerun)), seconds(paced)) == (1, [0, 60])


index = task_of("to index while someone types")


def test_the_last_text_is_indexed(clock):
    for text in ("a", "ab", "ab", "abc", "abc"):
        index.delay(text=text)
        clock.advance(1)
    clock.advance(60)

    assert texts(index) == ["abc"]


rated = task_of("ten starts a second per customer")


def test_thirty_equal_requests_start_ten_a_second(clock):
    for _ in range(30):
        rated.delay()
    rated.delay(customer="b", text="b")
    clock.advance(10)

    assert seconds(rated) == [0, *(number / 10 for number in range(30))]
    assert texts(rated)[1] == "b"


untagged = shared_task(name="readme.untagged", base=SingletonTask, bind=True)(body)
TENANTS = code_of("each tenant's jobs kept apart")


def test_tenants_are_kept_apart_by_an_argument_or_by_a_header(app):
    argument, setting = TENANTS
    app.conf.update(keywords(setting))

    with SingletonLocks() as locks:
        locks.queue_calls(app)
        by_argument = [untagged.delay(**{argument: name}) for name in "aba"]
        by_header = [untagged.apply_async(headers={"tenant": name}) for name in "aba"]

    assert [call.joined for call in by_argument + by_header] == [False, False, True] * 2


# On a worker

build = task_of("a new push to stop the running build")
ordered = task_of("an account's calls to run one by one, in order")
TWO = ("readme.charge", "readme.refund")
charge, refund = (task_of("two tasks kept off one account", name=name) for name in TWO)
limited = task_of("three jobs per tenant at most")
planned = task_of("limits by plan, or a lock for each item")
HOLD, ASYNC_WITH = code_of("the same lock in a view, or an async one")
(WHY,) = code_of("to know why a task is not running")


@shared_task
def step(*_):
    journal.work("step", gate="step")
    return "done"


def start_steps(self):
    return self.replace(chain(step.s(), step.s()))


workflow = task_of("a chain or chord that never overlaps itself", start_steps)


def a_push_stops_the_build(setup):
    calls = []
    for number, commit in enumerate(("a", "b", "b"), 1):
        calls.append(build.delay(text=commit))
        journal.wait_started(build.name, number)
    journal.open(build.name)

    assert calls[-1].get(TIMEOUT) == "b"
    with pytest.raises(TaskRevokedError):
        calls[0].get(TIMEOUT)
    assert [run.error for run in journal.runs(build.name)] == ["JobReplaced"] * 2 + [None]


def every_call_runs_in_order(setup):
    calls = [ordered.delay(text=text) for text in "caab"]
    wait_in_line(setup, *calls[1:])
    journal.open(ordered.name)

    assert values(calls) == texts(ordered) == list("caab")
    assert journal.max_overlap(ordered.name) == 1


def enters_view(line):
    """Whether a view that starts with this line gets the lock. It does not wait for it."""
    names = {"hold": lambda name: hold(name, wait=0)}
    exec(f"async def view():\n    {line} pass", names)
    try:
        asyncio.run(names["view"]())
    except LockUnavailable:
        return False
    return True


def tasks_and_views_keep_off_one_account(setup):
    views = [HOLD, HOLD.replace("with", ASYNC_WITH)]
    assert all(map(enters_view, views))
    calls = [charge.delay()]
    journal.wait_started(charge.name)
    calls += [charge.delay(), refund.delay(), refund.delay()]
    assert len({call.id for call in calls}) == 4
    wait_in_line(setup, *calls[1:])

    assert not any(map(enters_view, views))
    words = WHY.replace("TASK_ID", calls[-1].id).removeprefix("celery -A proj singleton ").split()
    assert "account:7" in cli(setup.app, *words).stdout
    for name in TWO:
        journal.open(name)
    values(calls)
    runs = [run for run in journal.runs() if run.label in TWO]
    assert len(runs) == 4
    assert all(first.end < second.start for first, second in itertools.pairwise(runs))


def equal_calls_fill_a_limit_and_all_run(setup):
    for task, limit in ((limited, 3), (planned, 2)):
        calls = [task.delay(customer="pro") for _ in range(limit + 1)]
        assert len({call.id for call in calls}) == limit + 1
        journal.wait_started(task.name, limit)
        started = {run.task_id for run in journal.runs(task.name)}
        wait_in_line(setup, *(call for call in calls if call.id not in started))
        journal.open(task.name)

        values(calls)
        assert (len(texts(task)), journal.max_overlap(task.name)) == (limit + 1, limit)


def a_workflow_does_not_overlap_itself(setup):
    calls = [workflow.delay()]
    journal.wait_started("step")
    calls.append(workflow.delay())
    journal.open("step")

    assert values(calls) == ["done"] * 2
    assert len(journal.runs("step")) == 2


ticking = task_of("a beat job that never overlaps or piles up")


def ticks_neither_overlap_nor_pile_up(setup):
    beat = setup.start_beat({"tick": {"task": ticking.name, "schedule": 0.1}})
    journal.wait_started(ticking.name)
    before = beat.logs().count("Sending due task")
    wait_until(lambda: beat.logs().count("Sending due task") > before + 3, "more ticks")
    beat.close()
    journal.open(ticking.name)

    wait_until(lambda: ticking.lock_status().state == "idle", "the job to end")
    assert len(texts(ticking)) == 1


@pytest.mark.leaves_keys
def test_the_rows_about_running_jobs(celery_setup):
    a_push_stops_the_build(celery_setup)
    every_call_runs_in_order(celery_setup)
    tasks_and_views_keep_off_one_account(celery_setup)
    equal_calls_fill_a_limit_and_all_run(celery_setup)
    a_workflow_does_not_overlap_itself(celery_setup)
    ticks_neither_overlap_nor_pile_up(celery_setup)


surviving = task_of("a job to survive a deploy's SIGKILL")


@short_lease
@pytest.mark.leaves_keys
@pytest.mark.worker(concurrency=1)
def test_a_job_survives_a_kill(celery_setup):
    call = surviving.delay(text="kept")
    journal.wait_started()

    celery_setup.worker.kill()
    journal.open_all()
    celery_setup.start_worker()

    assert call.get(TIMEOUT) == "kept"


def test_the_doctor_has_no_warning_for_a_row(app):
    found = [each.found for each in doctor.examine(app) if each.level != "ok"]

    assert [text for text in found if text.startswith((*ROWS, *TWO))] == []


#: These rows only point to a recipe, which test_recipes.py or test_django_cache.py runs whole.
RUN_AS_RECIPES = {
    "one digest for twenty calls",
    "to back off after a 429",
    "to give up on a busy lock, or skip the job",
    "a job's state, with a Cancel button",
    "to call from a service that has no task code",
    "to share a Redis with Django's cache",
    "to scale workers on the jobs that wait",
}


def test_every_row_has_a_story():
    assert set(TOLD) | RUN_AS_RECIPES == set(ROWS)

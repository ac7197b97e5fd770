"""The released version and the working tree on one Redis, in every mix of callers and workers.

A story has two sides, each a caller and a worker. The first side's call comes first, and the
second side's meets it. All stories share one test, because starting the processes costs most.
A story whose end takes long returns the checks of that end, so that the others can go on meanwhile.
"""

import itertools
import uuid
from typing import NamedTuple

import pytest

from harness import VERSIONS, versions
from tests.support import journal, wait_until
from tests.upgrade.fleet import Caller
from tests.upgrade.tasks import LIMIT


class Side(NamedTuple):
    caller: Caller
    worker: str

    def call(self, task, key, **plan):
        return self.caller.call(task, key, self.worker, **plan)

    def start(self, task, key, **plan):
        """A call whose body has started, and goes on until the gate named ``key`` opens."""
        before = len(journal.runs(key))
        call = self.call(task, key, gate=key, **plan)
        journal.wait_started(key, before + 1)
        return call

    def line_up(self, task, key, **plan):
        """A call that has reached its worker, and stands in line."""
        call = self.call(task, key, **plan)
        self.see_waiting(task, key, call.id)
        return call

    def see_waiting(self, task, key, task_id):
        def overlap_or_waiting():
            assert len(journal.running(key)) == len(journal.runs(key)), "it did not wait"
            return task_id in self.caller.remote.waiting(task, key)

        wait_until(overlap_or_waiting, f"{task_id} to stand in line")


def ran(key, *, at_once=1):
    """The calls whose bodies ran, in order. They must have kept to the limit, on growing fences."""
    runs = journal.runs(key)
    assert journal.max_overlap(key) == at_once
    if at_once == 1:
        assert all(a.fence < b.fence for a, b in itertools.pairwise(runs))
    return [run.details["call"] for run in runs]


def a_running_job_is_joined_and_followed(fleet, first, second, key):
    run = first.start("join", key)
    joined = second.call("join", key)
    follower = second.line_up("join", key, options={"task_id": str(uuid.uuid4())})
    chain = second.caller.chain("join", key, second.worker, tail_on=first.worker)
    first.see_waiting("join", key, chain.id)
    journal.open(key)

    assert (joined.answer, joined.id) == ("joined", run.id)
    assert run.outcome() == joined.outcome() == follower.outcome() == run.name
    assert chain.outcome() == f"after {run.name}"
    assert ran(key) == [run.name]


def a_queued_job_is_joined_or_replaced(fleet, first, second, key):
    tasks = ("join", "raise", "rerun", "latest")
    with fleet.paused(first.worker):
        older = [first.call(task, key + task) for task in tasks]
        newer = [second.caller.call(task, key + task, first.worker) for task in tasks]

    assert [call.answer for call in newer] == ["joined", "refused", "joined", "sent"]
    served_by = [call.name for call in (*older[:3], newer[3])]
    assert [call.outcome() for call in newer] == served_by
    assert [call.outcome() for call in older] == [*served_by[:3], "TaskRevokedError"]
    assert [ran(key + task) for task in tasks] == [[name] for name in served_by]


def a_duplicate_is_refused(fleet, first, second, key):
    run = first.start("raise", key)
    refused = second.call("raise", key)
    journal.open(key)

    assert (refused.answer, refused.id) == ("refused", run.id)
    assert run.outcome() == run.name
    assert ran(key) == [run.name]


def a_rerun_follows_once(fleet, first, second, key):
    run = first.start("rerun", key)
    again = second.line_up("rerun", key)
    joined = first.caller.call("rerun", key, second.worker)
    journal.open(key)

    assert (joined.answer, joined.id) == ("joined", again.id)
    assert again.outcome() == joined.outcome() == again.name
    assert ran(key) == [run.name, again.name]


def the_latest_replaces_a_waiter(fleet, first, second, key):
    run = first.start("latest", key)
    replaced = second.line_up("latest", key)
    newest = first.line_up("latest", key)
    journal.open(key)

    assert (replaced.outcome(), newest.outcome()) == ("TaskRevokedError", newest.name)
    assert ran(key) == [run.name, newest.name]


def waiters_keep_their_order(fleet, first, second, key):
    calls = [first.start("wait", key), second.line_up("wait", key), first.line_up("wait", key)]
    journal.open(key)

    assert [call.outcome() for call in calls] == ran(key) == [call.name for call in calls]


def a_finished_job_is_joined_within_its_interval(fleet, first, second, key):
    run = first.call("interval", key)
    assert run.outcome() == run.name
    joined = second.call("interval", key)

    assert (joined.answer, joined.outcome()) == ("joined", run.name)
    assert ran(key) == [run.name]


def a_retry_moves_to_the_other_worker_and_is_joined(fleet, first, second, key):
    run = first.start("join", key, retry={"countdown": 0, "queue": second.worker})
    follower = second.line_up("join", key, options={"task_id": str(uuid.uuid4())})
    joined = second.call("join", key)
    journal.open(key)

    def the_end():
        assert run.outcome() == joined.outcome() == follower.outcome() == run.name
        assert ran(key) == [run.name, run.name]
        assert [fleet.version_of(run) for run in journal.runs(key)] == [first.worker, second.worker]

    journal.wait_ended(key)
    return the_end


def readers_share_and_a_writer_waits(fleet, first, second, key):
    readers = [first.start("read", key), second.start("read", key)]
    writer = second.line_up("write", key)
    late_reader = first.line_up("read", key)
    journal.open(key)

    for call in (*readers, writer, late_reader):
        assert call.outcome() == call.name
    assert ran(key, at_once=2) == [call.name for call in (*readers, writer, late_reader)]
    *reads, write, late_read = journal.runs(key)
    assert max(read.end for read in reads) < write.start < write.end < late_read.start


def a_limit_counts_both_sides(fleet, first, second, key):
    calls = [side.start("limited", key) for side in (first, second)]
    calls.append(second.line_up("limited", key))
    journal.open(key)

    assert [call.outcome() for call in calls] == ran(key, at_once=LIMIT)


def tasks_and_holds_take_turns(fleet, first, second, key):
    names = [first.caller.hold(key, gate=key)]
    journal.wait_started(key)
    assert not second.caller.remote.is_free(key)
    names.append(second.line_up("write", key).name)
    names.append(second.caller.hold(key))
    first.see_waiting("write", key, None)
    names.append(first.line_up("write", key).name)
    journal.open(key)

    journal.wait_ended(key, len(names))
    assert ran(key) == names


def the_command_line_reads_and_frees_the_other_sides_records(fleet, first, second, key):
    singleton = second.caller.remote.singleton
    finished = first.call("interval", f"{key} finished")
    finished.outcome()
    holder, waiter = first.start("write", key), first.line_up("write", key)
    queued = first.caller.call("join", key, "unread")
    states = {
        finished.id: "finished",
        holder.id: "running",
        waiter.id: "waiting",
        queued.id: "queued",
    }

    def listed():
        jobs = singleton("list")[1]["jobs"]
        return {job["task_id"]: job["state"] for job in jobs if job["task_id"] in states}

    wait_until(lambda: listed() == states, lambda: f"{listed()} to be {states}")
    assert singleton("sweep")[0] == 0
    assert listed() == states
    entries = singleton("why", key)[1]["locks"][key]
    assert [entry["task_id"] for entry in entries] == [holder.id, waiter.id]
    assert entries[0]["pid"] == journal.runs(key)[0].pid

    assert singleton("release", holder.id)[0] == 1
    assert singleton("release", queued.id)[0] == 0
    again = first.call("join", key)
    assert (again.answer, again.outcome()) == ("sent", again.name)
    assert singleton("release", holder.id, "--force")[0] == 0
    assert waiter.outcome() == waiter.name
    journal.open(key)
    holder.outcome()


STORIES = [
    a_running_job_is_joined_and_followed,
    a_queued_job_is_joined_or_replaced,
    a_duplicate_is_refused,
    a_rerun_follows_once,
    the_latest_replaces_a_waiter,
    waiters_keep_their_order,
    a_finished_job_is_joined_within_its_interval,
    a_retry_moves_to_the_other_worker_and_is_joined,
    readers_share_and_a_writer_waits,
    a_limit_counts_both_sides,
    tasks_and_holds_take_turns,
]


def test_every_mix_of_versions_acts_as_one(fleet, redis_server):
    for version in VERSIONS:
        fleet.start_worker(version, concurrency=3)
    fleet.wait_ready()

    mixes = [mix for mix in itertools.product(VERSIONS, repeat=4) if len(set(mix)) > 1]
    plays = list(itertools.product(mixes, STORIES))
    for ours, theirs in itertools.permutations(VERSIONS):
        mix = (ours, ours, theirs, theirs)
        plays.append((mix, the_command_line_reads_and_frees_the_other_sides_records))
    ends = {}
    for mix, story in plays:
        title = f"{story.__name__}, with caller, worker, caller, worker = {mix}"
        print(title)  # Shown on failure.
        first, second = (Side(fleet.callers[mix[i]], mix[i + 1]) for i in (0, 2))
        if end := story(fleet, first, second, uuid.uuid4().hex):
            ends[title] = end
    for title, end in ends.items():
        print("The end of", title)
        end()

    fleet.check_code()


def test_versions_that_do_not_share_their_locks_are_caught(fleet):
    fleet.start_worker("released", concurrency=1)
    fleet.start_worker("current", concurrency=1, settings={"singleton_lock_prefix": "apart"})
    fleet.wait_ready()
    first, second = (Side(fleet.callers[version], version) for version in VERSIONS)

    with pytest.raises(AssertionError, match="it did not wait"):
        waiters_keep_their_order(fleet, first, second, "key")


def test_a_checkout_without_the_released_commit_is_told_what_to_do(monkeypatch):
    monkeypatch.setattr(versions, "RELEASED_COMMIT", "0" * 40)

    with pytest.raises(RuntimeError, match="git fetch --unshallow"):
        versions.package_of.__wrapped__("released")

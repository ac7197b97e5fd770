"""A short chaos run, and proof that its checker can fail."""

import os
import re
import subprocess
import sys

import pytest

from chaos import checker, counter, log
from chaos.history import History
from harness.binaries import ROOT


@pytest.fixture
def chaos(tmp_path):
    def run(*args):
        command = [sys.executable, "-m", "chaos", *map(str, args)]
        env = os.environ | {"TMPDIR": str(tmp_path)}
        return subprocess.run(
            command, cwd=ROOT, env=env, capture_output=True, text=True, check=False
        )

    return run


@pytest.mark.timeout(240)
def test_the_promises_hold_through_a_short_run_of_faults(chaos):
    done = chaos("--seed", 1, "--seconds", 12)

    assert done.returncode == 0, done.stdout + done.stderr
    for count in ("calls", "runs", "merges", "faults", "writes"):
        assert re.search(rf"^{count} +[1-9]", done.stdout, re.MULTILINE), done.stdout


@pytest.mark.timeout(240)
def test_a_broken_lock_fails_the_run_and_its_history_is_kept(chaos, tmp_path):
    done = chaos("--seed", 1, "--seconds", 3, "--rate", 40, "--break-lock")

    assert done.returncode == 1
    assert "  overlap: " in done.stdout, done.stdout + done.stderr
    (kept,) = tmp_path.glob("chaos-1-*")
    assert "ready." in (kept / "gevent.log").read_text()
    assert "  overlap: " in chaos("--check", kept).stdout


def test_the_counter_refuses_a_holder_once_a_later_one_has_read(tmp_path, monkeypatch):
    monkeypatch.setenv(log.DIRECTORY, str(tmp_path))
    (tmp_path / "counters").mkdir()

    assert counter.read("c", 1, "stale") == counter.read("c", 2, "live") == 0
    with pytest.raises(counter.FencedOff):
        counter.write("c", 1, "stale", 7)
    counter.write("c", 2, "live", 1)

    assert counter.writes(tmp_path / "counters" / "c") == [1]


def test_a_line_cut_short_by_a_kill_costs_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv(log.DIRECTORY, str(tmp_path))
    (tmp_path / "file").write_text('{"a": 1}\n{"b"')
    log.append("file", {"c": 3})

    assert log.read(tmp_path / "file") == [{"a": 1}, {"c": 3}]


def event(event, at=100, **facts):
    return [{"event": event, "at": at, **facts}]


def run(name, at, live, *, limit=1, ends=True, **facts):
    start = {"node": "w", "id": name, "call": 1, "job": "j", "fence": at, "retries": 0} | facts
    events = event("start", at, run=name, limits={"r": limit}, **start)
    return events + event("live", live, run=name) + (event("end", live, run=name) if ends else [])


def call(number, at, kind="join", *, state="SUCCESS", value=None, error=None):
    task_id = f"id{number}"
    events = event("call", at, call=number, kind=kind, job="j", id=task_id)
    return events + event("result", id=task_id, state=state, value=value, error=error)


def fault(kind, node, at):
    return event("fault", at, kind=kind, node=node, end=at + 1)


def failing_checks(events):
    return list(checker.violations(History(events)))


READER = 1000
LATE_CALL = run("a", 1, 2) + event("stored", 3, id="a", state="SUCCESS") + call(2, 4, value="a")
NEVER_RAN = call(1, 0, state="PENDING") + event("sent", 0, id="id1", message="m")
KILL = fault("kill_worker", "w", 0)
LAST_REPLACED = call(1, 0, "latest", value="a") + call(2, 1, "latest", state="REVOKED")
LAST_REPLACED += run("a", 2, 3)
BACKWARDS = call(1, 0, "latest", value="b") + call(2, 1, "latest", value="a")
BACKWARDS += run("a", 2, 3, call=2) + run("b", 20, 21, call=1)
TWICE = run("a", 1, 2, id="x") + run("b", 20, 21, id="x")

WRONG = {
    "two holders": ("overlap", run("a", 1, 3) + run("b", 2, 4)),
    "one over the limit": (
        "overlap",
        run("a", 1, 9, limit=2) + run("b", 2, 9, limit=2) + run("c", 3, 4, limit=2),
    ),
    "a reader beside a writer": ("overlap", run("a", 1, 3) + run("b", 2, 4, limit=READER)),
    "a fence that shrinks": ("fence_order", run("a", 1, 2, fence=9) + run("b", 3, 4)),
    "a reader's fence below a writer's": (
        "fence_order",
        run("a", 1, 2, fence=9) + run("b", 3, 4, limit=READER),
    ),
    "a fence given twice": ("fence_order", run("a", 1, 2) + run("b", 3, 4, fence=1)),
    "a value written twice": ("lost_update", event("counter", name="r", writes=[1, 2, 2])),
    "a live holder fenced off": ("lost_update", run("a", 1, 3) + event("fenced", 2, run="a")),
    "a call that raised": ("lost_call", event("call", call=1, kind="join", job="j", error="E")),
    "a call that never ran": ("lost_call", NEVER_RAN),
    "a call that a worker acknowledged without a run": (
        "lost_call",
        NEVER_RAN + KILL + event("acked", message="m"),
    ),
    "another job's result": ("lost_call", call(1, 0, value="a") + run("a", 1, 2, job="other")),
    "a merge under wait": ("lost_call", call(2, 0, "wait", value="a") + run("a", 1, 2)),
    "a revoked join": ("lost_call", call(1, 0, state="REVOKED")),
    "a follower of a lost run": ("lost_call", call(1, 0, state="FAILURE", error="LockLost")),
    "a merge into a finished run": ("stale_result", LATE_CALL),
    "a rerun that joined": ("stale_result", run("a", 1, 3) + call(2, 2, "rerun", value="a")),
    "the last call replaced": ("stale_arguments", LAST_REPLACED),
    "every call replaced": (
        "stale_arguments",
        call(1, 0, "latest", state="REVOKED") + fault("refuse", "caller", 0),
    ),
    "old arguments after new": ("stale_arguments", BACKWARDS),
    "a copy that ran": ("ran_twice", TWICE),
    "a copy that ran, and a fault elsewhere": ("ran_twice", TWICE + fault("cut", "other", 2)),
    "a key left": ("left_behind", event("leftover", what="key", why="it never expires")),
}

RIGHT = {
    "one after another": call(1, 0, value="a") + run("a", 1, 2) + run("b", 3, 4),
    "readers together, in any order": (
        run("a", 1, 4, limit=READER, fence=9) + run("b", 2, 3, limit=READER)
    ),
    "a paused holder that is fenced off": (
        run("a", 1, 2, ends=False) + run("b", 3, 4) + event("fenced", 5, run="a")
    ),
    "a message that the broker lost to a killed worker": NEVER_RAN + KILL,
    "a call that lost its own lock": (
        call(1, 0, state="FAILURE", error="LockLost") + event("lost", id="id1")
    ),
    "a merge into a run that was cut off": LATE_CALL + fault("refuse", "w", 2),
    "a call replaced while the caller was cut off": LAST_REPLACED + fault("refuse", "caller", 0),
    "old arguments after Redis forgot": BACKWARDS + fault("flush_redis", "redis", 10),
    "a copy of a run that died": run("a", 1, 2, id="x", ends=False) + run("b", 3, 4, id="x"),
    "a copy of a run that was killed before its ack": TWICE + fault("kill_worker", "w", 2),
    "a copy after Redis forgot": TWICE + fault("restart_redis", "redis", 10),
}


@pytest.mark.parametrize(("check", "events"), WRONG.values(), ids=WRONG)
def test_the_checker_finds(check, events):
    assert failing_checks(events) == [check]


@pytest.mark.parametrize("events", RIGHT.values(), ids=RIGHT)
def test_the_checker_allows(events):
    assert failing_checks(events) == []


def test_every_check_is_seen_to_fail():
    assert {name for name, _ in WRONG.values()} == {check.__name__ for check in checker.CHECKS}

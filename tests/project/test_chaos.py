"""A short chaos run, a planted fault that is caught, and the checker's rules one by one."""

import json
import subprocess
import sys

import pytest

from chaos import checker, counter, log
from chaos.history import History
from chaos.plants import PLANTS, Plant, lua
from chaos.wire import Tap
from harness.binaries import ROOT


def chaos(*args):
    command = [sys.executable, "-m", "chaos", *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_the_promises_hold_through_a_short_run_of_faults(tmp_path):
    faults = "kill_child,kill_worker,freeze_worker,stop_worker,cut,refuse,drop_replies"
    options = ["--seed", 1, "--seconds", 6, "--rate", 12, "--calm", 0.5, "--faults", faults]
    done = chaos(*options, "--out", tmp_path)

    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert all(summary["counts"][name] for name in ("calls", "runs", "merges", "faults", "writes"))
    assert summary["ordinary"]["library"]["calls"] == summary["ordinary"]["control"]["calls"] > 0
    assert "| `redis`: " in chaos("--table", tmp_path).stdout


def test_a_give_back_that_drops_its_messages_is_caught(tmp_path):
    done = chaos("--seed", 1, "--plant", "give-back-dropped", "--out", tmp_path)

    assert done.returncode == 1
    assert "  lost_call: " in done.stdout, done.stdout + done.stderr
    assert "  lost_call: " in chaos("--check", tmp_path).stdout


def test_each_check_has_a_plant_whose_place_is_in_the_package():
    checks = {check.__name__ for check in (*checker.CHECKS, *checker.COMPARISONS)}
    assert {plant.check for plant in PLANTS.values()} == checks
    for plant in PLANTS.values():
        assert plant.edited()
    with pytest.raises(LookupError, match="0 files have 'gone'"):
        Plant("overlap", lua("gone", "return"), ()).edited()


def test_the_proxy_tells_a_message_that_was_only_popped():
    def pop(tag):
        tap.request(b"*3\r\n$5\r\nBRPOP\r\n")
        message = {"headers": {"task": "t", "id": f"id-{tag}"}, "properties": {"delivery_tag": tag}}
        tap.reply(json.dumps(message).encode())

    def write(tag, *replies):
        other.request(f"MULTI\r\nHSET unacked {tag}\r\nEXEC\r\n".encode())
        for reply in replies:
            other.reply(reply)

    pops = {}
    tap, other = Tap(pops, "w"), Tap(pops, "w")
    pop("kept")
    write("kept", b"+OK\r\n", b"+QUEUED\r\n*1\r\n:1\r\n")
    pop("paused")
    write("paused", b"+OK\r\n")
    pop("refused")
    write("refused", b"+OK\r\n-OOM command not allowed\r\n")
    pop("last")
    tap.close(5)

    assert [(each.id, each.fetched_on, each.refusal, each.closed) for each in pops.values()] == [
        ("id-paused", True, None, None),
        ("id-refused", True, "OOM", None),
        ("id-last", False, None, 5),
    ]


def test_the_counter_refuses_a_holder_once_a_later_one_has_read(tmp_path, monkeypatch):
    monkeypatch.setenv(log.DIRECTORY, str(tmp_path))
    (tmp_path / "counters").mkdir()

    assert counter.read("c", 1, "stale") == counter.read("c", 2, "live") == 0
    with pytest.raises(counter.FencedOff):
        counter.write("c", 1, "stale", 7)
    counter.write("c", 2, "live", 1)

    assert counter.writes(tmp_path / "counters" / "c") == [1]


def test_a_line_cut_short_by_a_kill_costs_no_other(tmp_path):
    (tmp_path / "file").write_text('{"a": 1}\n{"b"')
    log.append(tmp_path / "file", {"c": 3})

    assert log.read(tmp_path / "file") == [{"a": 1}, {"c": 3}]


def event(event, at=100, **facts):
    return [{"event": event, "at": at, **facts}]


def run(name, at, live, *, limit=1, ends=True, **facts):
    start = {"node": "w", "id": name, "call": 1, "job": "j", "fence": at, "retries": 0} | facts
    events = event("start", at, run=name, limits={"r": limit}, **start)
    return events + event("live", live, run=name) + (event("end", live, run=name) if ends else [])


def call(number, at, kind="join", *, state="SUCCESS", value=None, error=None, **facts):
    task_id = facts.pop("id", f"id{number}")
    facts = {"acks_late": False, "end": at} | facts
    events = event("call", at, call=number, kind=kind, job="j", id=task_id, **facts)
    return events + event("result", id=task_id, state=state, value=value, error=error)


def fault(kind, node, at, seconds=1):
    return event("fault", at, kind=kind, node=node, end=at + seconds)


def received(task_id, *times, node="w"):
    return [
        each for at in times for each in event("received", at, id=task_id, node=node, again=False)
    ]


def job_lost(**facts):
    return call(1, 0, state="FAILURE", error="JobLost", **facts)


def passed(*receipts, at=20, second_call=10.5, **facts):
    """A call is made at 10, and reaches the worker "w" at those times. A later one starts first."""
    first = call(1, 10, "wait", value="a", **facts) + received("id1", *receipts) + run("a", 30, 31)
    second = call(2, second_call, "wait", value="b") + run("b", at, at + 1, call=2)
    return first + second


def stranded(task, since):
    return received("x", 5) + event("stranded", id="x", task=task, since=since)


def rated(*grants):
    runs = (run(str(at), at, at, limit=READER, fence=int(at * 1e6), gap=1) for at in grants)
    return [event for each in runs for event in each]


def spaced(*grants):
    runs = (run(str(at), at, at, fence=int(at * 1e6)) for at in grants)
    return call(1, 0, "spaced", value=str(grants[0])) + [e for each in runs for e in each]


def debounced(start):
    return call(1, 0, "debounced", value="a") + run("a", start, 5)


def restarted(*, until=None, **outcome):
    """A newer call comes at 12. The first run is stopped, or else goes on until that time."""
    first = run("a", 11, until or 12.5, id="id1", ends=bool(until))
    first += [] if until else event("restarted", 12.4, run="a")
    second = call(2, 12, "restart", value="b") + run("b", 20, 21, call=2)
    return call(1, 10, "restart", **outcome) + first + second


def cancel(at, **outcome):
    return event("cancel", at, job="j", end=at, clock=at, **outcome or {"found": {}})


def revoked(number, at, **facts):
    return call(number, at, "cancelled", state="REVOKED", **facts)


def granted(at, starts=21):
    """A call is made at 10, and gets its locks at that time."""
    events = run("a", starts, starts + 1, id="id1", fence=int(at * 1e6))
    return call(1, 10, "cancelled", value="a") + events


def gave_up(at, countdown=None):
    outcome = {"state": "FAILURE", "error": "LockUnavailable", "countdown": countdown}
    return call(1, 10, "impatient", **outcome) + event("gave_up", at, id="id1")


def workflow(stranger=30, **second_step):
    """Its host starts at 10, and its steps at 11 and 20. Another takes the lock at that time."""

    def holder(name, at, **facts):
        return run(name, at, at + 0.1, fence=int(at * 1e6), **facts)

    events = holder("host", 10, id="id1") + event("workflow", host="host", steps=["s1", "s2"])
    events += holder("s1", 11, host="host", sender="host") + holder("other", stranger)
    return events + holder("s2", 20, host="host", sender="s1", **second_step)


def step_lost_its_lock(called_at, **step):
    follower = call(2, called_at, "spanning", state="FAILURE", error="LockLost")
    return workflow(**step) + event("broke", 21, host="host", id="s2", error="LockLost") + follower


def step_again(sender):
    return workflow() + run("again", 40, 41, id="s2", fence=40 * 10**6, host="host", sender=sender)


def killed(at, node="w", kind="kill_worker", was_clean=False):
    return fault(kind, node, at - 0.5) + event("died", at, victim=node, was_clean=was_clean)


def popped(at=10, task_id="id1", task="chaos.tasks.join", **facts):
    facts = {"node": "w", "closed": at, "fetched_on": False, "refusal": None} | facts
    return event("popped", at, id=task_id, task=task, **facts)


def dead_letter(at=20):
    return event("dead_letter", at, id="id1", task="chaos.tasks.join", reason="expired")


def refused(at, task_id="id1", seconds=0):
    facts = {"id": task_id, "task": "t", "node": "w", "error": "OperationalError(full)"}
    return event("refused", at, began=at - seconds, **facts)


def crashed(where):
    return event("crashed", 10, victim="w", code=1, error="E", where=where)


def bystander(at, *starts, ends=True, acks_late=False):
    """An ordinary call, and a run on the worker "w" at each of those times."""
    facts = {"kind": "bystander", "call": at, "due": at, "end": at, "acks_late": acks_late}
    events = event("ordinary_call", at, id=f"o{at}", **facts)
    for start in starts:
        name = f"o{at}-{start}"
        events += event("ordinary_start", start, run=name, id=f"o{at}", node="w", seconds=1)
        events += event("ordinary_end", start + 1, run=name) if ends else []
    return events


def lost_to_kills(times, each=1):
    calls = (bystander(at + n / 100, at + 0.5, ends=False) for at in times for n in range(each))
    return [e for events in (*calls, *(killed(at + 1) for at in times)) for e in events]


def delayed(times):
    return [each for at in times for each in bystander(at, at + 4)]


def failing_checks(events, control=()):
    return list(checker.violations(History(events), History(control)))


READER = 1000
LATE_CALL = run("a", 1, 2) + event("stored", 3, id="a", state="SUCCESS") + call(2, 4, value="a")
NEVER_RAN = call(1, 0, state="PENDING")
KILL = killed(10)
FULL = fault("fill_broker", "broker", 9, 2)
CLEAN_STOP = killed(10, kind="stop_worker", was_clean=True)
CLAIM = event("leftover", what="key", why="", task="chaos.tasks.join", written=0)
LAST_REPLACED = call(1, 0, "latest", value="a") + call(2, 1, "latest", state="REVOKED")
LAST_REPLACED += run("a", 2, 3)
BACKWARDS = call(1, 0, "latest", value="b") + call(2, 1, "latest", value="a")
BACKWARDS += run("a", 2, 3, call=2) + run("b", 20, 21, call=1)
TWICE = run("a", 1, 2, id="x") + run("b", 20, 21, id="x")
SILENT_THEN_KILLED = TWICE + fault("silence_broker", "w", 1.5, 10) + killed(10)
LONG_RUN_TWICE = received("x", 10) + run("a", 10, 20, id="x") + run("b", 30, 31, id="x")
CUT_IN_MID_RUN = LONG_RUN_TWICE + fault("cut_broker", "w", 15)
DIED_ONCE = received("id1", 1) + fault("kill_worker", "w", 2)
DIED_THRICE = received("id1", 1, 10, 20)
DIED_THRICE += [each for at in (2, 11, 21) for each in fault("kill_worker", "w", at)]
JOINED = call(2, 1, id="id1", state="FAILURE", error="JobLost", joined=True)
DEATH = event("died", 12, victim="w", was_clean=False)
NORTH = call(1, 0, value="a", tenant="north")
JOINED_AFTER_CANCEL = revoked(1, 10) + cancel(11) + revoked(2, 13, id="id1", joined=True)
FAILED_CANCEL = cancel(11, error="LockUnavailable()")
FOUND_RUNNING = granted(20) + cancel(19, found={"id1": "running"})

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
    "a call that never ran, and a kill": ("lost_call", NEVER_RAN + KILL),
    "a message popped, and no fault": ("lost_call", NEVER_RAN + popped()),
    "a message popped long before a kill": ("lost_call", NEVER_RAN + popped(2) + KILL),
    "a message popped, and another's kill": ("lost_call", NEVER_RAN + popped() + killed(10, "x")),
    "a message popped at a clean shutdown": ("lost_call", NEVER_RAN + popped() + CLEAN_STOP),
    "a message popped by a worker that fetched on": (
        "lost_call",
        NEVER_RAN + popped(fetched_on=True) + KILL,
    ),
    "a message that a full Redis would not take back": (
        "lost_call",
        NEVER_RAN + popped(refusal="OOM") + FULL + CLEAN_STOP,
    ),
    "a publish that failed with no fault": ("lost_call", NEVER_RAN + refused(10)),
    "a publish that failed while another worker's link was silent": (
        "lost_call",
        NEVER_RAN + refused(10) + fault("silence_broker", "other", 9),
    ),
    "a waiter dropped as it was given back": (
        "lost_call",
        NEVER_RAN + received("id1", 1) + CLEAN_STOP + dead_letter(10),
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
    "a worker that exited": ("crash", event("crashed", victim="w", code=1)),
    "a worker that died in the library, on a full broker": (
        "crash",
        crashed("celery_singleton_lock/x.py f") + FULL,
    ),
    "a default address": ("stray_connection", event("dialled", what="localhost:6379")),
    "a claim left": ("left_behind", CLAIM),
    "a message lost to a slow broker": (
        "lost_call",
        NEVER_RAN + popped() + fault("delay_broker", "w", 10),
    ),
    "a wrong outcome, and a copy that the broker lost": (
        "lost_call",
        call(1, 0, state="REVOKED") + popped() + KILL,
    ),
    "an ordinary task that never ran": ("ordinary_lost", bystander(9) + KILL),
    "an acks_late task lost with its worker": (
        "ordinary_lost",
        bystander(9, 9.5, ends=False, acks_late=True) + KILL,
    ),
    "ordinary tasks lost to ten kills": ("ordinary_lost", lost_to_kills(range(0, 100, 10))),
    "an ordinary task repeated in a stall": (
        "ordinary_repeated",
        bystander(9, 9, 16) + fault("stall_main", "w", 9.5, 8),
    ),
    "an ordinary task repeated in the pause of a soft shutdown": (
        "ordinary_repeated",
        bystander(9, 9, 16) + fault("soft_shutdown", "w", 9.5, 10),
    ),
    "ordinary tasks delayed again and again": ("ordinary_delayed", delayed(range(0, 30, 3))),
    "JobLost, and another worker's death": (
        "lost_call",
        job_lost() + received("id1", 1) + fault("kill_worker", "other", 2),
    ),
    "JobLost at once under acks_late": ("lost_call", job_lost(acks_late=True) + DIED_ONCE),
    "JobLost at once after a join": ("lost_call", job_lost() + JOINED + DIED_ONCE),
    "a merge into a finished run, and a fault of the broker": (
        "stale_result",
        LATE_CALL + fault("refuse_broker", "w", 2),
    ),
    "a call replaced by another tenant's": (
        "stale_arguments",
        call(1, 0, "latest", state="REVOKED", tenant="north")
        + call(2, 1, "latest", value="a")
        + run("a", 2, 3, call=2),
    ),
    "a copy of a job that plain Celery had acknowledged": (
        "ran_twice",
        CUT_IN_MID_RUN + call(1, 0, value="b"),
    ),
    "a message left with a dead worker": ("stranded", stranded("chaos.tasks.join", since=4)),
    "another tenant's result": ("wrong_tenant", NORTH + run("a", 1, 2, tenant="south")),
    "a tenant's header lost": ("wrong_tenant", NORTH + run("a", 1, 2)),
    "two starts within a gap": ("too_fast", rated(1, 1.9)),
    "starts that each gain a little": ("too_fast", rated(1, 1.985, 2.97)),
    "two runs within min_interval": ("too_soon", spaced(1, 1.99)),
    "a run within its debounce": ("too_soon", debounced(0.2)),
    "a run that a newer call did not stop": ("not_restarted", restarted(until=14, value="a")),
    "a restarted run that failed": ("not_restarted", restarted(state="FAILURE", value="a")),
    "a restarted run stopped again as it cleaned up": (
        "not_restarted",
        restarted(state="REVOKED") + event("stopped_again", 12.45, run="a", node="w"),
    ),
    "a call revoked by an earlier cancel": ("wrongly_cancelled", cancel(9) + revoked(1, 10)),
    "a call that joined a cancelled one": ("wrongly_cancelled", JOINED_AFTER_CANCEL),
    "a grant after a cancel": ("not_cancelled", granted(20) + cancel(15)),
    "a grant after a cancel, and a worker's death": (
        "not_cancelled",
        granted(20) + cancel(19) + fault("kill_worker", "w", 19),
    ),
    "a cancelled run that started again": ("not_cancelled", FOUND_RUNNING),
    "a cancel that raised with no fault": ("not_cancelled", FAILED_CANCEL),
    "LockUnavailable within lock_wait": ("gave_up_early", gave_up(10.2)),
    "a countdown taken for waiting": ("gave_up_early", gave_up(10.6, countdown=0.5)),
    "a stranger between two steps": ("interleaved", workflow(12)),
    "a stranger before the first step": ("interleaved", workflow(10.5)),
    "a stranger between two steps, and a worker's death": (
        "interleaved",
        workflow(12) + fault("kill_worker", "w", 11),
    ),
    "a step's LockLost without a cause": ("lost_call", step_lost_its_lock(11)),
    "the LockLost of a workflow that was over": ("lost_call", step_lost_its_lock(30, ends=False)),
    "a step's message that ran twice": ("ran_twice", step_again("s1")),
    "an override that joined": ("lost_call", call(2, 0, "override", value="a") + run("a", 1, 2)),
    "a copy of a task that had returned behind a silent link": (
        "ran_twice",
        SILENT_THEN_KILLED + event("stored", 3, id="x", state="SUCCESS"),
    ),
    "a rejection with no publish that failed": (
        "lost_call",
        call(1, 0, state="FAILURE", error="Reject") + FULL,
    ),
    "a waiter passed": ("out_of_order", passed(10.1)),
    "a call passed within a lease": ("out_of_order", passed(15, at=11)),
    "a late call passed by one made after it arrived": ("out_of_order", passed(15, second_call=16)),
    "a waiter passed while another worker's link was silent": (
        "out_of_order",
        passed(10.1, 21.1) + fault("silence_broker", "other", 9, 12),
    ),
    "a waiter passed in a quick handover": ("out_of_order", passed(10.1, 12.5) + DEATH),
    "a waiter passed while its worker drained": (
        "out_of_order",
        passed(10.1, 16.1)
        + fault("stop_worker", "w", 11, 6)
        + event("died", 16, victim="w", was_clean=True),
    ),
    "a waiter passed in a quick reconnect": (
        "out_of_order",
        passed(10.1, 12.5) + fault("cut_broker", "w", 12, 0),
    ),
    "a waiter passed in a short outage": (
        "out_of_order",
        passed(10.1) + fault("refuse", "w", 12, 0.5),
    ),
    "a waiter passed, and faults elsewhere": (
        "out_of_order",
        passed(10.1) + fault("freeze_worker", "other", 11, 5) + fault("refuse", "caller", 11, 5),
    ),
}

RIGHT = {
    "one after another": call(1, 0, value="a") + run("a", 1, 2) + run("b", 3, 4),
    "readers together, in any order": (
        run("a", 1, 4, limit=READER, fence=9) + run("b", 2, 3, limit=READER)
    ),
    "a paused holder that is fenced off": (
        run("a", 1, 2, ends=False) + run("b", 3, 4) + event("fenced", 5, run="a")
    ),
    "a message that the broker lost to a killed worker": NEVER_RAN + popped() + KILL + CLAIM,
    "a publish that timed out on a silent link": (
        NEVER_RAN + refused(30, seconds=21) + fault("silence_broker", "w", 9)
    ),
    "a copy of a task that was killed as it sent its retry into a silent link": (
        SILENT_THEN_KILLED + event("stored", 22, id="x", state="RETRY")
    ),
    "a rejection for a retry that a full broker refused": (
        call(1, 0, state="FAILURE", error="Reject") + refused(10) + FULL
    ),
    "a job that a solo worker's cold shutdown ended": (
        call(1, 0, state="FAILURE", error="NotImplementedError")
        + received("id1", 1, node="solo")
        + fault("soft_shutdown", "solo", 2)
    ),
    "a retry that a full broker refused": NEVER_RAN + refused(10) + FULL,
    "a chain whose next step a full broker refused": (
        call(1, 0, "chain", state="FAILURE", error="OperationalError") + refused(10) + FULL
    ),
    "a waiter dropped as its worker was killed": (
        NEVER_RAN + received("id1", 1) + KILL + dead_letter(10)
    ),
    "a claim that an old snapshot brought back": CLAIM + fault("restore_snapshot", "redis", 1),
    "a worker that a full broker ended in kombu": crashed("kombu/transport/redis.py ack") + FULL,
    "an ordinary task lost with its worker": bystander(9, 9.5, ends=False) + KILL,
    "many ordinary tasks lost to a few kills": lost_to_kills([0, 20, 40], each=30),
    "ordinary tasks delayed on a starved machine": (
        delayed(range(0, 30, 3)) + event("starved", times=[5, 15])
    ),
    "an ordinary task repeated after a cut": bystander(9, 9, 12) + fault("cut_broker", "w", 9.5),
    "the same, where the locks are on the broker": (
        event("began", 0, shared=True) + bystander(9, 9, 12) + fault("cut", "w", 9.5)
    ),
    "a waiter passed while the machine stood still": passed(10.1) + event("overload", 12, end=14),
    "a call that lost its own lock": (
        call(1, 0, state="FAILURE", error="LockLost") + event("lost", id="id1")
    ),
    "a merge into a run that was cut off": LATE_CALL + fault("refuse", "w", 2),
    "a call replaced while the caller was cut off": LAST_REPLACED + fault("refuse", "caller", 0),
    "old arguments after Redis forgot": BACKWARDS + fault("flush_redis", "redis", 10),
    "a copy of a run that died": run("a", 1, 2, id="x", ends=False) + run("b", 3, 4, id="x"),
    "a copy of a run that was killed before its ack": TWICE + fault("kill_worker", "w", 2),
    "a copy after Redis forgot": TWICE + fault("restart_redis", "redis", 10),
    "a copy of a job whose late ack was cut off": (
        CUT_IN_MID_RUN + call(1, 0, value="b", acks_late=True)
    ),
    "a copy of a message that was published twice": (
        LONG_RUN_TWICE + call(1, 0, value="b") + fault("cut_broker", "caller", 0)
    ),
    "a message that the broker lost to a cut": NEVER_RAN + popped() + fault("cut_broker", "w", 10),
    "JobLost after its worker died": job_lost() + DIED_ONCE,
    "JobLost after three tries": job_lost(acks_late=True) + JOINED + DIED_THRICE,
    "a plain task's message left with a dead worker": stranded("chaos.tasks.tail", since=4),
    "a message that its last worker never saw": stranded("chaos.tasks.join", since=6),
    "a tenant's own result": NORTH + run("a", 1, 2, tenant="north"),
    "a start on time after one that was a little late": rated(1, 2.015, 3),
    "runs a min_interval apart": spaced(1, 2),
    "a run after its debounce": debounced(0.3),
    "a restarted run that was revoked": restarted(state="REVOKED"),
    "a run that ended before the news came": restarted(until=12.9, value="a"),
    "a run cut off from the news": restarted(until=14, value="a") + fault("refuse", "w", 12),
    "a call revoked by a later cancel": revoked(1, 10) + cancel(11),
    "a call revoked by a cancel that came late": (
        FAILED_CANCEL + fault("silence", "caller", 10, 8) + revoked(1, 12)
    ),
    "a call that joined a cancelled one after Redis forgot": (
        JOINED_AFTER_CANCEL + fault("restore_snapshot", "redis", 12, 0)
    ),
    "a run of a call made after a cancel": cancel(9) + granted(20),
    "a late start of a job granted before its cancel": granted(14) + cancel(15),
    "a grant repeated after a lost reply": FOUND_RUNNING + fault("drop_replies", "w", 19),
    "a cancel that Redis forgot": granted(20) + cancel(15) + fault("flush_redis", "redis", 16),
    "a cancel that missed a call made without Redis": (
        granted(20) + cancel(15) + fault("refuse", "caller", 9.5)
    ),
    "LockUnavailable after lock_wait": gave_up(10.3),
    "a stranger after max_hold": workflow(14.1),
    "a stranger after Redis forgot": workflow(13) + fault("flush_redis", "redis", 11.5, 0),
    "a stranger after a step failed": (
        workflow(12) + event("broke", 11.5, host="host", id="s1", error="JobLost")
    ),
    "a follower of a workflow whose step lost its lock": step_lost_its_lock(11, ends=False),
    "a step sent again by a copy of the one before": step_again("a copy"),
    "a step that the broker lost": (
        workflow() + call(1, 0, "spanning", state="PENDING") + KILL + popped(task_id="s2")
    ),
    "a call for later passed": passed(10.1, countdown=0.5),
    "a call passed after it had not arrived for a lease": passed(15),
    "a call passed that got no place": passed(10.1) + fault("refuse", "caller", 9.5),
    "a waiter passed after Redis forgot": passed(10.1) + fault("flush_redis", "redis", 12),
    "a waiter passed a lease after its worker died": passed(10.1, 16) + DEATH,
    "a waiter passed behind a slow link": passed(10.1) + fault("delay", "w", 9, 3),
    "a waiter passed as it was given back into a silent link": (
        passed(10.1)
        + event("received", 21.1, id="id1", node="w", again=True)
        + fault("silence_broker", "other", 9, 12)
    ),
    "a waiter passed in a long freeze": passed(10.1) + fault("freeze_worker", "w", 12, 3),
    "a waiter passed while the broker was away": (
        passed(10.1, 18) + fault("restart_broker", "broker", 12, 5)
    ),
}


@pytest.mark.parametrize(("check", "events"), WRONG.values(), ids=WRONG)
def test_the_checker_finds(check, events):
    assert failing_checks(events) == [check]


@pytest.mark.parametrize("events", RIGHT.values(), ids=RIGHT)
def test_the_checker_allows(events):
    assert failing_checks(events) == []


@pytest.mark.parametrize(
    "events",
    [
        bystander(9),
        bystander(9, 9, 16),
        lost_to_kills(range(0, 100, 10)),
        delayed(range(0, 30, 3)),
        crashed("celery/worker/loops.py asynloop"),
    ],
    ids=["lost", "repeated", "lost to kills", "delayed", "crashed"],
)
def test_the_checker_allows_what_the_control_does_too(events):
    assert failing_checks(events) != []
    assert failing_checks(events, control=events) == []

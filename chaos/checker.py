"""Reads a history, and yields what is wrong with it.

No fault excuses an overlap, a fence out of order or a lost update. A call may lack an outcome only
if the broker was seen to lose its message to a fault: see ``losses.py``. The other checks say which
faults excuse them, and why. ``bystanders.py`` has the checks of ordinary tasks.
"""

import itertools
import math
from collections.abc import Iterator

from celery import states

from chaos import bystanders, losses, order
from chaos.history import GOES_BACK, MARGIN, SILENCES_BROKER, Event, History, Run, grouped
from chaos.scenario import DEBOUNCE, LOCK_WAIT, MAX_HOLD, MIN_INTERVAL

#: The kinds of call that replace older ones; that need a run which begins after them; that keep
#: their order; and that use ``hold()``.
REPLACING = ("latest", "restart", "debounced")
RERUNNING = ("rerun", "spaced")
ORDERED = ("wait", "override")
HOLDING = ("held", "awaited")
#: The kinds of call that are never served by another call's run.
UNMERGED = (*REPLACING, *ORDERED, *HOLDING, "transfer", "audit", "limited", "rated", "computed")
UNMERGED += ("impatient",)
#: How often a job that may run again is tried before it fails with ``JobLost``.
TRIES = 3
#: How long an ack may take from a body in the pool to the broker.
ACK_DELAY = 1
#: By how much a start that was late may be nearer to the next.
SLACK = 0.021
#: Redis keeps some times in milliseconds.
ROUNDING = 0.001
#: How soon a newer call stops a running body.
RESTART_DELAY = 1
#: No message of a run is on its way for longer.
LONGEST_WAIT = 30


def overlap(history: History) -> Iterator[str]:
    """A resource never has more live holders than the smallest of their limits."""
    for name, runs in history.holders().items():
        inside = []
        for run in runs:
            inside = [*(other for other in inside if other.live > run.at), run]
            if len(inside) > min(other.limits[name] for other in inside):
                yield f"{name} was held at once by {', '.join(map(str, inside))}"


def fence_order(history: History) -> Iterator[str]:
    """No fence is given twice, and of two holders that exclude each other the later's is higher."""
    for fence, runs in grouped(history.runs.values(), lambda run: run.fence).items():
        if len(runs) > 1:
            yield f"{', '.join(map(str, runs))} share the fence {fence}"
    for name, runs in history.holders().items():
        highest = highest_alone = 0
        for run in runs:
            alone = run.limits[name] == 1
            if run.fence < (highest if alone else highest_alone):
                yield f"{run} has a lower fence than an earlier holder of {name}"
            highest = max(highest, run.fence)
            highest_alone = max(highest_alone, run.fence if alone else 0)


def lost_update(history: History) -> Iterator[str]:
    """Each accepted write adds one to the last, and only a holder that is not live is refused."""
    for counter in history.events["counter"]:
        for before, after in itertools.pairwise([0, *counter["writes"]]):
            if after != before + 1:
                yield f"{counter['name']} went from {before} to {after}"
    for run in history.runs.values():
        if run.fenced is not None and run.live > run.fenced:
            yield f"{run} was fenced off while it was live"


def lost_call(history: History) -> Iterator[str]:
    """Every call is accepted, and ends: as a run that may serve it did, or for a good reason.

    A fault of the broker can make a publish raise, in the caller or in a workflow, as it does under
    plain Celery.
    """
    dropped = excused_calls(history)
    lost = {event["id"] for event in history.events["lost"]}
    for call in history.calls:
        if call["call"] in dropped and not has_ended(history, call):
            continue
        if fault := _fault_in_outcome(history, call, lost):
            yield f"{_name(call)} {fault}"


def _fault_in_outcome(history: History, call: Event, lost: set[str]) -> str | None:
    if "error" in call:
        return None if losses.cause_of_error(history, call) else f"raised {call['error']}"
    result = history.results.get(call["id"], {"state": "PENDING", "error": None})
    if run := history.served_by(call):
        fits = run.call == call["call"] if call["kind"] in UNMERGED else run.job == call["job"]
        return None if fits else f"got the outcome of {run}"
    # A follower of a lost run must run itself, not share these. A workflow's failure it shares.
    for own in (call.get("head", call["id"]), *_broken_steps(history, call, result["error"])):
        cut_short = any(run.end is None for run in history.runs_by_id[own])
        if result["error"] == "LockLost" and (own in lost or cut_short):
            return None
        given_up = result["error"] in ("JobLost", "WorkerLostError")
        if given_up and _may_be_given_up(history, call, own):
            return None
    if result["error"] and _could_not_go_on(history, call, result["error"]):
        return None
    if result["error"] == "NotImplementedError" and _was_cancelled_on_solo(history, call):
        return None
    if call["kind"] in (*REPLACING, "cancelled") and result["state"] == "REVOKED":
        return None  # See stale_arguments and wrongly_cancelled.
    if call["kind"] in (*HOLDING, "impatient") and result["error"] == "LockUnavailable":
        return None
    return f"ended as {result['state']} {result['error'] or ''}".strip()


def _could_not_go_on(history: History, call: Event, error: str) -> bool:
    """This call failed so to publish its retry, for which Celery raises ``Reject``. Or a workflow
    of this call, or one that it may have followed, failed so to publish a step."""
    own = history.messages_of(call)
    for workflow in history.events["workflow"] if call["kind"] == "spanning" else ():
        host = history.runs[workflow["host"]]
        if host.job == call["job"] and call["at"] < host.at + MAX_HOLD:
            own |= {host.id, *workflow["steps"]}
    return any(
        each["id"] in own and (error == "Reject" or each["error"].startswith(f"{error}("))
        for each in history.events["refused"]
        if losses.cause_of_refusal(history, each)
    )


def _was_cancelled_on_solo(history: History, call: Event) -> bool:
    """A cold shutdown asks the solo pool to end its task. It cannot, and says so in that task."""
    runs = (run for run in history.runs.values() if run.node == "solo" and run.job == call["job"])
    receipts = (each for task_id in history.messages_of(call) for each in history.receipts[task_id])
    times = [*(run.at for run in runs), *(r["at"] for r in receipts if r["node"] == "solo")]
    return any(
        (fault["kind"], fault["node"]) == ("soft_shutdown", "solo")
        for at in times
        for fault in history.faults_between(at, at + MARGIN)
    )


def _broken_steps(history: History, call: Event, error: str | None) -> Iterator[str]:
    """The steps that failed so, in the workflows that the call may have started or followed."""
    for step in history.events["broke"]:
        host = history.runs[step["host"]]
        if (host.job, step["error"]) == (call["job"], error) and call["at"] < host.at + MAX_HOLD:
            yield step["id"]


def _may_be_given_up(history: History, call: Event, task_id: str) -> bool:
    """A job fails with its worker, unless it acknowledges late or a call has joined it.

    Celery itself fails a job whose child alone has died, joined or not. Redis can forget a join.
    """
    error = history.results[call["id"]]["error"]
    joins = (other for other in history.calls if other.get("joined") and other["id"] == task_id)
    joined = error == "JobLost" and any(not history.forgot(j["at"], math.inf) for j in joins)
    return history.deliveries_struck(task_id) >= (TRIES if call["acks_late"] or joined else 1)


def has_ended(history: History, call: Event) -> bool:
    return history.results.get(call.get("id"), {}).get("state") in states.READY_STATES


def stale_result(history: History) -> Iterator[str]:
    """A call is not merged into a run whose result could be read; under "rerun", one that began.

    A holder that is cut off cannot say that it has ended, which excuses the former.
    """
    stored = {e["id"]: e for e in history.events["stored"] if e["state"] != "IGNORED"}
    for call in history.calls:
        if not (run := history.served_by(call)):
            continue
        run = history.runs_by_id[run.id][-1]  # If it ran again, the first result is still shown.
        if call["kind"] in RERUNNING and run.at < call["at"]:
            yield f"{_name(call)} was merged into {run}, which had begun"
        ending = stored.get(run.id, call)
        # A workflow is ended by the worker of its last step.
        node = ending.get("node") if call["kind"] == "spanning" else run.node
        if run.at < ending["at"] < call["at"] and not history.disturbed(node, run.at, ending["at"]):
            yield f"{_name(call)} was merged into {run}, which had ended"


def stale_arguments(history: History) -> Iterator[str]:
    """Under "latest", only its tenant's newer call replaces a call, and none runs after a newer.

    The order of calls is kept in Redis. So it is excused for a job that was called while the
    caller may have been cut off, or that Redis forgot in mid-course.
    """
    excused = excused_calls(history)
    runs_of = grouped(history.runs.values(), lambda run: (run.job, run.tenant))
    latest = (call for call in history.calls if call["kind"] in REPLACING and "id" in call)
    for (job, tenant), calls in grouped(latest, lambda c: (c["job"], c.get("tenant"))).items():
        runs = [run for run in runs_of[job, tenant] if run.live is not None]
        revoked = [c for c in calls if history.results.get(c["id"], {}).get("state") == "REVOKED"]
        if any(call["call"] in excused for call in calls):
            continue
        if len(revoked) == len(calls) and not runs_of[job, tenant]:
            yield f"every call of {job} was replaced"
        if any(history.disturbed("caller", call["at"], call["at"]) for call in calls):
            continue
        if calls[-1] in revoked and not history.forgot(calls[0]["at"], calls[-1]["at"]):
            yield f"{_name(calls[-1])} was replaced, and no call is newer"
        for earlier, later in itertools.pairwise(runs):
            if later.call < earlier.call and not history.forgot(calls[0]["at"], later.at):
                yield f"{later} came after {earlier}"


def ran_twice(history: History) -> Iterator[str]:
    """A message whose run has ended does not run again.

    Excused are a run whose release or ack a fault may have stopped, one that Redis forgot, and one
    that a fault of the broker would have repeated under plain Celery too.
    """
    # A step that runs twice sends the next one twice, as two messages with one id.
    for runs in grouped(history.runs.values(), lambda run: (run.id, run.sender)).values():
        # A retry is a new message, and hold() knows nothing of messages.
        copies = [run for run in runs if not run.retries and not run.job.startswith("held-")]
        for first, second in itertools.pairwise(copies):
            if first.end is None or history.forgot(first.at, second.at):
                continue
            if history.disturbed(first.node, first.end, first.end):
                continue
            if _was_killed_while_publishing(history, first, second.at):
                continue
            if not _plain_celery_may_repeat(history, first):
                yield f"{first} had ended, and its message came again as {second}"


def _was_killed_while_publishing(history: History, run: Run, until: float) -> bool:
    """The body had ended, but a silent link held up its retry or its next step, so that its task
    had not returned when its worker was killed."""
    is_silent = any(
        fault["kind"] in SILENCES_BROKER and fault["node"] in (run.node, "broker")
        for fault in history.faults_between(run.end, run.end)
    )
    # A task that ignores its result records no return at all, and so is never excused here.
    returns = [each["at"] for each in history.events["stored"] if each["id"] == run.id]
    has_returned = not returns or any(run.end <= at < until for at in returns)
    was_killed = any(
        death["victim"] == run.node and not death["was_clean"] and run.end <= death["at"] < until
        for death in history.events["died"]
    )
    return is_silent and was_killed and not has_returned


def _plain_celery_may_repeat(history: History, run: Run) -> bool:
    """The connection broke as the message was published, or between its receipt and its ack."""
    call = next((call for call in history.calls if call["call"] == run.call), None)
    if call is None:
        return False
    receipts = (r["at"] for r in history.receipts[run.id] if r["node"] == run.node)
    acked = (run.end if call["acks_late"] else run.at) + ACK_DELAY
    unacknowledged = history.lost_the_broker(run.node, min(receipts, default=run.at), acked)
    if sender := history.runs.get(run.sender):
        return unacknowledged or history.lost_the_broker(sender.node, sender.at, run.at)
    return unacknowledged or history.lost_the_broker("caller", call["at"], call["end"])


def left_behind(history: History) -> Iterator[str]:
    """Once the faults end, the work ends too, and leaves only markers that expire.

    What a job's record says of a message also stays until it expires, if the broker has lost that
    message, or if Redis has gone back to a time before it ran.
    """
    lost = losses.lost_messages(history).values()

    def may_stay(key: Event) -> bool:
        near = history.faults_between(key["written"], key["written"], margin=LONGEST_WAIT)
        if any(fault["kind"] in GOES_BACK for fault in near):
            return True
        return any(loss.task == key["task"] and loss.fault in near for loss in lost)

    for leftover in history.events["leftover"]:
        if not (leftover.get("task") and may_stay(leftover)):
            yield f"{leftover['what']}: {leftover['why']}"


def crash(history: History, control: History) -> Iterator[str]:
    """A worker ends only when it is told to, or of an error that ends plain Celery's too.

    That is one which a worker of the control died of, in the same function, or a full broker's.
    """
    plain = {(event.get("error"), event.get("where")) for event in control.events["crashed"]}
    for event in history.events["crashed"]:
        error, where = event.get("error"), event.get("where", "")
        is_full = losses.full_broker(history, event["at"] - MARGIN, event["at"])
        is_plain = (error, where) in plain or (
            is_full and where.startswith("kombu/transport/redis")
        )
        if not (error and is_plain):
            cause = f": {error} in {where}" if error else ""
            yield f"{event['victim']} exited with {event['code']} at {event['at']:.1f}{cause}"


def stranded(history: History) -> Iterator[str]:
    """A singleton's message does not wait for the visibility timeout once a worker has seen it."""
    for event in history.events["stranded"]:
        receipts = history.receipts[event["id"]]
        seen = [each for each in receipts if event["since"] <= each["at"] < event["at"]]
        if seen and event["task"] not in losses.ORDINARY_TASKS:
            yield f"{event['task']}[{event['id']}] was left with {seen[-1]['node']}"


def out_of_order(history: History) -> Iterator[str]:
    """Under "wait", a job's calls for now start in the order that they were made in.

    See ``order.py`` for the excuses.
    """
    starts = {run.call: run.at for run in reversed(history.runs.values())}
    waits = (c for c in history.calls if c["kind"] in ORDERED and not c.get("countdown"))
    for calls in grouped((c for c in waits if c["call"] in starts), lambda c: c["job"]).values():
        for earlier, later in itertools.combinations(calls, 2):
            at = starts[later["call"]]
            if at < starts[earlier["call"]] and not order.may_be_passed(
                history, earlier, later, at
            ):
                yield f"{_name(later)} passed {_name(earlier)}"


def wrong_tenant(history: History) -> Iterator[str]:
    """A call gets the outcome of a run that had its own tenant's header. No fault excuses this."""
    for call in history.calls:
        if (run := history.served_by(call)) and run.tenant != call.get("tenant"):
            yield f"{_name(call)} for {call.get('tenant')} got {run}, which was for {run.tenant}"


def too_fast(history: History) -> Iterator[str]:
    """Under a rate, any two grants are a gap apart for each start from one to the other.

    A fence is the time of its grant in microseconds. No fault excuses this, as a Redis that has
    forgotten grants nothing for longer than a gap.
    """
    runs = sorted((run for run in history.runs.values() if run.gap), key=lambda run: run.fence)
    due = -math.inf
    for run in runs:
        if (granted := run.fence / 1e6) < due - SLACK:
            yield f"{run} started {due - granted:.3f} s before its rate allowed"
            due = granted
        due = max(due, granted) + run.gap


def too_soon(history: History) -> Iterator[str]:
    """A call waits out its debounce, and a job's grants are its ``min_interval`` apart.

    No fault excuses this. A Redis that has forgotten grants nothing for longer than the interval.
    """
    calls = {call["call"]: call for call in history.calls}
    kinds = grouped(history.runs.values(), lambda run: calls.get(run.call, {}).get("kind"))
    for run in kinds["debounced"]:
        if run.at < calls[run.call]["at"] + DEBOUNCE - ROUNDING:
            yield f"{run} started within its debounce"
    for runs in grouped(kinds["spaced"], lambda run: run.job).values():
        for earlier, later in itertools.pairwise(sorted(runs, key=lambda run: run.fence)):
            if (apart := (later.fence - earlier.fence) / 1e6) < MIN_INTERVAL - ROUNDING:
                yield f"{later} started {apart:.3f} s after {earlier}"


def not_restarted(history: History) -> Iterator[str]:
    """Under "restart", a newer call stops a run within a second, and that ends as ``REVOKED``.

    Excused is a fault that kept the news from the run, or its outcome from the backend. None
    excuses a second ``JobReplaced``, which cuts the run's ``finally`` blocks short.
    """
    for event in history.events["stopped_again"]:
        yield f"run {event['run']} on {event['node']} was interrupted as it cleaned up"
    restarts = (call for call in history.calls if call["kind"] == "restart" and "id" in call)
    for calls in grouped(restarts, lambda call: (call["job"], call.get("tenant"))).values():
        for call, newer in itertools.zip_longest(calls, calls[1:]):
            runs, state = history.runs_by_id[call["id"]], history.results[call["id"]]["state"]
            for run in runs:
                if newer and _outlasted(history, run, call, newer):
                    yield f"{run} went on to its end after {_name(newer)}"
            if runs and (at := runs[-1].restarted) and state != "REVOKED":
                # A worker that dies just then leaves a job that was cut off.
                given_up = _may_be_given_up(history, call, call["id"])
                if history.served_by(call) is runs[-1] or not given_up:
                    yield f"{runs[-1]} was restarted at {at:.3f}, and ended as {state}"


def _outlasted(history: History, run: Run, call: Event, newer: Event) -> bool:
    since = max(run.at, newer["end"])
    if run.end is None or run.end < since + RESTART_DELAY or history.forgot(call["at"], run.end):
        return False
    unranked = any(history.disturbed("caller", each["at"], each["end"]) for each in (call, newer))
    return not (unranked or history.disturbed(run.node, since, since + RESTART_DELAY))


def wrongly_cancelled(history: History) -> Iterator[str]:
    """A call ends as ``REVOKED`` only if its job was cancelled after the call was made.

    There are two excuses. A cancel that raised an error may reach Redis later, or only in part.
    And once Redis has forgotten, a call can join an earlier one without knowing it as cancelled.
    """
    cancels = grouped(history.events["cancel"], lambda cancel: cancel["job"])
    calls = (call for call in history.calls if call["kind"] == "cancelled" and "id" in call)
    for task_id, sharing in grouped(calls, lambda call: call["id"]).items():
        first = sharing[0]  # The others have joined it.
        for call in sharing if history.results[task_id]["state"] == "REVOKED" else ():
            since = first["at"] if history.forgot(first["at"], call["end"]) else call["at"]
            if not any(
                since < cancel["end"] + (LONGEST_WAIT if "error" in cancel else 0)
                for cancel in cancels[call["job"]]
            ):
                yield f"{_name(call)} was revoked, and no cancel came after it"


def not_cancelled(history: History) -> Iterator[str]:
    """Once a cancel has returned, no earlier call of its job is granted its locks.

    The fence tells when that grant was, as a body may start long after it. Excused are a call
    whose caller may not have reached Redis, and one that Redis forgot. A cancel may raise only
    ``LockUnavailable``, and only while a fault keeps it from Redis.
    """
    calls = {call["call"]: call for call in history.calls}
    runs = grouped(history.runs.values(), lambda run: run.job)
    for cancel in history.events["cancel"]:
        name = f"the cancel of {cancel['job']} at {cancel['at']:.1f}"
        if error := cancel.get("error"):
            is_cut_off = history.disturbed("caller", cancel["at"], cancel["end"])
            if not (is_cut_off and error.startswith("LockUnavailable(")):
                yield f"{name} raised {error}"
            continue
        for run in runs[cancel["job"]]:
            call = calls[run.call]
            if call["at"] > cancel["at"] or run.fence / 1e6 < cancel["clock"]:
                continue
            # A job that the cancel found running gets a new fence if its grant's reply was lost.
            was_running = cancel["found"].get(run.id) == "running"
            if was_running and history.disturbed(run.node, cancel["at"], cancel["end"]):
                continue
            is_undated = history.disturbed("caller", call["at"], call["end"])
            if not (is_undated or history.forgot(call["at"], run.at)):
                yield f"{run} started after {name}"


def gave_up_early(history: History) -> Iterator[str]:
    """A call gets ``LockUnavailable`` only ``lock_wait`` after it was due. No fault excuses it."""
    calls = {call.get("id"): call for call in history.calls}
    for failure in history.events["gave_up"]:
        if call := calls.get(failure["id"]):  # A call whose publish raised has no id.
            waited = failure["at"] - call["at"] - (call["countdown"] or 0)
            if waited < LOCK_WAIT - SLACK:
                yield f"{_name(call)} gave up {waited:.3f} s after it was due"


def interleaved(history: History) -> Iterator[str]:
    """From a job's start to its workflow's last guest, nobody else gets a lock of that job.

    That ends at ``max_hold``, when a step fails, or when Redis forgets. A step's later copies do
    not count, as the first may have ended the workflow.
    """
    holders = history.holders()
    failures = grouped(history.events["broke"], lambda step: step["host"])
    for workflow in history.events["workflow"]:
        host = history.runs[workflow["host"]]
        guests = [runs[0] for step in workflow["steps"] if (runs := history.runs_by_id[step])]
        last = max(run.fence for run in (host, *guests))
        until = min(last, host.fence + (MAX_HOLD - ROUNDING) * 1e6)
        for name in host.limits:
            for run in holders[name]:
                if run.host == host.run or not host.fence < run.fence < until:
                    continue
                failed = any(step["at"] < run.at for step in failures[host.run])
                if not (failed or history.forgot(host.at, run.at)):
                    yield f"{run} got {name} within the workflow of {host}"


def stray_connection(history: History) -> Iterator[str]:
    """No process dials an address that it was not given, such as a default one."""
    yield from dict.fromkeys(event["what"] for event in history.events["dialled"])


def excused_calls(history: History) -> dict[int, losses.Loss]:
    """The calls that depend on a message which the broker lost."""
    lost = losses.lost_messages(history)
    calls = history.calls if lost else ()
    return {c["call"]: lost[m] for c in calls for m in history.messages_of(c) if m in lost}


def _name(call: Event) -> str:
    return f"call {call['call']} ({call['kind']}, {call['job']}, id {call.get('id')})"


CHECKS = (
    overlap,
    fence_order,
    lost_update,
    lost_call,
    stale_result,
    stale_arguments,
    ran_twice,
    left_behind,
    stray_connection,
    stranded,
    out_of_order,
    wrong_tenant,
    too_fast,
    too_soon,
    not_restarted,
    wrongly_cancelled,
    not_cancelled,
    gave_up_early,
    interleaved,
)
#: These also read the control's history.
COMPARISONS = (crash, *bystanders.CHECKS)


def violations(history: History, control: History) -> dict[str, list[str]]:
    """What each check found, for those that found something."""
    found = {check.__name__: list(check(history)) for check in CHECKS}
    found |= {check.__name__: list(check(history, control)) for check in COMPARISONS}
    return {name: violations for name, violations in found.items() if violations}

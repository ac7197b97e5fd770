"""The scripts' rules that need no process, each as a short story on a set clock."""

import pytest

from celery_singleton_lock import Lock
from celery_singleton_lock.store import keys
from celery_singleton_lock.store.verdicts import Lost
from tests.support.stage import JOB, LEASE, WAITER, kind

pytestmark = [pytest.mark.core, pytest.mark.leaves_keys]

LOCK, OTHER = keys.lock("a"), "other/2/b"


def outcome(stage, message, *names, **fields):
    """The verdict on a message, which then ends as a worker would end it."""
    delivery = stage.deliver(message, *names, **fields)
    stage.finish(delivery, "succeeded" if kind(delivery.verdict) == "granted" else "discarded")
    return kind(delivery.verdict)


def token(delivery):
    return delivery.holder.token


# "latest"


def test_max_wait_cuts_countdowns_short_until_the_job_has_run(stage):
    def call():
        message = stage.message("latest", delay=5, max_wait=12)
        verdict = stage.claim(message)
        stage.confirm(message, verdict.due)
        stage.wait(4)
        return message, verdict.sooner

    messages, sooner = zip(*(call() for _ in range(5)), strict=True)
    assert sooner == (0, 0, 1000, 5000, 5000)
    assert outcome(stage, messages[-1]) == "granted"
    assert call()[1] == 0


@pytest.mark.parametrize(
    ("gap", "order", "verdicts"),
    [
        (3, [0, 1, 2], ["replaced", "replaced", "granted"]),
        (7, [0, 1, 2], ["granted", "replaced", "granted"]),
        (7, [2, 1, 0], ["granted", "replaced", "replaced"]),
    ],
    ids=["within max_wait", "past it, one older call runs", "but never after a newer"],
)
def test_which_calls_run_under_latest(stage, gap, order, verdicts):
    messages = []
    for _ in order:
        messages.append(stage.send("latest", max_wait=12))
        stage.wait(gap)

    assert [outcome(stage, messages[number]) for number in order] == verdicts


@pytest.mark.parametrize(
    ("clock_error", "verdicts"),
    [
        (-100, ["replaced", "granted"]),
        (0, ["granted", "replaced"]),
        (9000, ["granted", "replaced"]),
    ],
    ids=["behind", "right", "ahead"],
)
def test_a_call_from_an_outage_is_ranked_by_its_callers_clock(stage, clock_error, verdicts):
    before = stage.send("latest")
    stage.wait(1)
    during = stage.message("latest", rank=f"{stage.now + clock_error}000000")
    stage.wait(1)

    assert [outcome(stage, during), outcome(stage, before)] == verdicts
    assert outcome(stage, stage.send("latest")) == "granted"


def test_calls_from_an_outage_end_on_the_newest_whichever_arrives_first(stage):
    older, newer = (stage.message("latest", rank=f"{stage.now - ago}000000") for ago in (9, 8))

    assert [outcome(stage, newer), outcome(stage, older)] == ["granted", "replaced"]


def test_the_newer_call_takes_over_the_place_in_line(stage):
    stage.store.acquire(holder := stage.holder("a"))
    older = stage.deliver(stage.send("latest"), "a")
    stage.deliver(stage.message("allow"), "a")
    newer = stage.deliver(stage.send("latest"), "a")

    assert stage.ask(older) == "replaced"
    stage.store.release(holder)
    assert stage.renew_tickets(LOCK) == [token(newer)]


def test_the_copy_of_a_running_job_waits_when_no_rank_is_left(stage):
    running = stage.start(stage.send("latest"))
    stage.flush()
    assert stage.renew(running)

    assert stage.deliver(running.message, is_redelivered=True).verdict.cause == "forgot"


@pytest.mark.parametrize("has_newer", [False, True])
def test_a_message_without_a_claim_replaces_nothing_when_it_comes_again(stage, has_newer):
    sent, holder = stage.message("latest"), stage.holder("a")
    stage.store.acquire(holder)
    newest = stage.deliver(sent, "a")
    if has_newer:
        newest = stage.deliver(stage.message("latest"), "a")
    stage.deliver(sent, "a", is_redelivered=True)

    assert stage.ask(newest) == "wait"


# "wait"


def test_messages_take_turns_in_the_order_of_their_calls(stage):
    first, second, third = (stage.send("wait") for _ in range(3))
    last, middle = stage.deliver(third), stage.deliver(second)
    assert stage.renew_tickets() == []

    stage.finish(stage.start(first))
    for delivery in (middle, last):
        assert stage.renew_tickets() == [token(delivery)]
        assert stage.ask(delivery) == "granted"
        stage.finish(delivery)
    assert stage.client.exists(*map(stage.store.server.key, keys.with_lines([JOB]))) == 0


def seconds_until_called(stage):
    for seconds in range(60):
        if stage.renew_tickets():
            return seconds
        stage.wait(1)
    return None


@pytest.mark.parametrize("missing", [1, 30])
def test_messages_that_never_arrive_hold_up_the_rest_for_one_lease_in_all(stage, missing):
    late, *_ = (stage.send("wait") for _ in range(missing))
    waiting = stage.deliver(stage.send("wait"))

    assert seconds_until_called(stage) == 11
    assert stage.ask(waiting) == "granted"
    stage.finish(waiting)
    assert outcome(stage, late) == "granted"


def test_a_dead_workers_message_keeps_its_turn_for_as_long_as_it_takes_to_come_back(stage):
    stage.finish(stage.start(stage.send("wait")), "died")
    stage.deliver(stage.send("wait"))

    assert seconds_until_called(stage) == 16


def test_a_message_that_could_not_be_published_holds_up_nobody(stage):
    unsent = stage.send("wait")
    waiting = stage.deliver(stage.send("wait"))
    stage.store.finish(None, unsent, "withdrawn")

    assert stage.renew_tickets() == [token(waiting)]


@pytest.mark.parametrize("how", ["given back", "released"])
def test_a_ticket_that_leaves_after_its_worker_was_silent_is_not_called(stage, how):
    running = stage.start(stage.send("wait"))
    silent = stage.deliver(stage.send("wait"))
    stage.wait(11)
    stage.finish(running)
    if how == "given back":
        stage.give_back(silent)
    else:
        stage.store.release(silent.holder)

    stage.deliver(silent.message, is_redelivered=True)
    assert token(silent) not in stage.renew_tickets()


def test_a_placeholder_that_has_lapsed_holds_up_nobody(stage):
    stage.client.config_set("maxmemory-policy", "volatile-lru")  # So that no key expires.
    stage.store.pool.read_epoch()
    stage.send("wait")
    stage.wait(2 * 3600)

    assert outcome(stage, stage.send("wait")) == "granted"


# Giving back


def test_a_message_that_is_given_back_keeps_its_place(stage):
    stage.store.acquire(holder := stage.holder("a"))
    first, _ = (stage.deliver(stage.message("allow"), "a") for _ in range(2))
    stage.give_back(first)
    assert [entry.state for entry in stage.look(LOCK)] == ["running", "waiting"]

    again = stage.deliver(first.message, "a", waiter=OTHER, is_redelivered=True)
    stage.store.release(holder)
    assert stage.renew_tickets(LOCK, waiter=OTHER) == [token(again)]


@pytest.mark.parametrize("has_waited_for_a", [False, True])
def test_a_message_that_keeps_one_lock_comes_back_to_its_place_at_the_next(stage, has_waited_for_a):
    def waiting_for(*names):
        return stage.deliver(stage.message("allow"), *names)

    stage.store.acquire(stage.holder("b"))
    if has_waited_for_a:
        stage.store.acquire(holder_of_a := stage.holder("a"))
        ours, before = waiting_for("a", "b"), waiting_for("b")
        stage.store.release(holder_of_a)
        stage.ask(ours)  # It joins the back of the second line, though its number is the older.
    else:
        before, ours = waiting_for("b"), waiting_for("a", "b")
    behind = waiting_for("b")
    assert (ours.verdict.lock, ours.verdict.keeps) == (3, True)

    for _ in range(2):
        stage.give_back(ours)
        stage.give_back(ours)  # The first reply was lost.
        ours = stage.deliver(ours.message, "a", "b", waiter=OTHER, is_redelivered=True)
        line = [entry.task_id for entry in stage.look(keys.lock("b")) if entry.state == "waiting"]
        assert line == [each.message.id for each in (before, ours, behind)]


@pytest.mark.parametrize(("travel", "verdict"), [(1, "granted"), (3, "wait")])
def test_its_reserved_permit_is_kept_for_a_moment(stage, travel, verdict):
    stage.store.acquire(holder := stage.holder("a"))
    first, _ = (stage.deliver(stage.message("allow"), "a") for _ in range(2))
    stage.store.release(holder)
    stage.give_back(first)
    stage.wait(travel)

    assert outcome(stage, first.message, "a", waiter=OTHER, is_redelivered=True) == verdict


def test_giving_back_a_copy_does_not_revive_a_message_that_is_over(stage):
    running = stage.start(stage.send())
    copy = stage.deliver(running.message, is_redelivered=True)
    stage.finish(running)
    stage.give_back(copy)

    assert outcome(stage, running.message, is_redelivered=True) == "copy"


def test_giving_back_a_blocked_copy_does_not_lift_its_block(stage):
    running = stage.start(stage.send(acks_late=True))
    stage.wait(11)  # The job runs on, but has lost its lock.
    stage.store.block_copies({token(running): running.message.call}, LEASE)
    copy = stage.deliver(running.message, waiter=OTHER, is_redelivered=True)
    assert copy.verdict.cause == "copy"
    stage.give_back(copy)

    again = stage.deliver(running.message, waiter=OTHER, is_redelivered=True)
    assert (kind(again.verdict), getattr(again.verdict, "cause", None)) == ("wait", "copy")
    stage.wait(11)
    assert stage.ask(again) == "granted"


@pytest.mark.parametrize("is_given_back_while_blocked", [False, True])
def test_blocking_a_copy_that_was_given_back_keeps_its_place(stage, is_given_back_while_blocked):
    running = stage.start(stage.message("allow", acks_late=True), "a")
    block = {token(running): running.message.call}
    copy = stage.deliver(running.message, "a", is_redelivered=True)
    stage.give_back(copy)
    stage.store.block_copies(block, LEASE)
    stage.finish(running, "died")
    stage.store.acquire(holder := stage.holder("a"))
    stage.deliver(stage.message("allow"), "a")
    if is_given_back_while_blocked:
        stage.give_back(stage.deliver(running.message, "a", is_redelivered=True))
    stage.store.block_copies(block, 0)

    again = stage.deliver(running.message, "a", is_redelivered=True)
    stage.store.release(holder)
    assert stage.renew_tickets(LOCK) == [token(again)]


@pytest.mark.parametrize("junk", ["NaN", "[1e999]"])
def test_a_damaged_marker_can_be_given_back_and_blocked(stage, junk):
    running = stage.start(stage.send())
    marker = stage.store.server.key(keys.message_marker(running.message.call))
    damaged = f'{{"pending":true,"ticket":{junk},"minder":{junk},"minded_until":{junk}}}'

    stage.client.set(marker, damaged)
    stage.give_back(stage.receive(running.message))
    assert junk.encode() not in stage.store.pool.command("GET", marker)
    stage.client.set(marker, damaged)
    stage.store.block_copies({token(running): running.message.call}, LEASE)
    assert junk.encode() not in stage.store.pool.command("GET", marker)


def test_a_copy_that_takes_up_the_kept_permit_leaves_the_line(stage):
    first = stage.receive(stage.send())
    stage.ask(first, reserve=True)
    copy = stage.deliver(first.message, is_redelivered=True)
    stage.give_back(first)
    assert stage.ask(copy) == "granted"
    stage.finish(copy)

    assert stage.look() == []


def test_a_message_without_a_claim_comes_back_to_the_run_that_it_was_given(stage):
    lost = stage.start(stage.send(acks_late=True))
    stage.finish(lost, "died")
    stage.store.acquire(holder := stage.holder("a"))
    stage.give_back(stage.deliver(sent := stage.message(), "a"))
    stage.store.release(holder)
    running = stage.start(lost.message)
    again = stage.deliver(sent, "a", is_redelivered=True)
    assert kind(again.verdict) == "wait"
    stage.finish(running)

    assert stage.ask(again) == "granted"
    assert stage.runs() == "running"


# Lines


def test_readers_are_called_a_hundred_at_a_time(stage):
    stage.store.acquire(writer := stage.holder("a"))
    readers = [stage.holder(Lock("a", shared=True)) for _ in range(130)]
    for reader in readers:
        stage.store.acquire(reader, ticket_ttl=LEASE)
    tokens = [reader.token for reader in readers]

    stage.store.release(writer)
    assert sorted(stage.renew_tickets(LOCK)) == tokens[:100]
    for reader in readers[:20]:
        assert kind(stage.store.acquire(reader)) == "granted"
    assert sorted(stage.renew_tickets(LOCK)) == tokens[20:120]


@pytest.mark.parametrize(
    ("is_new", "cause", "pause"), [(True, "fresh", 3), (False, "forgot", LEASE)]
)
def test_an_empty_server_grants_nothing_at_first(stage, is_new, cause, pause):
    if is_new:
        stage.store.server.epoch = b""
    stage.flush()
    first, second = stage.holder("a"), stage.holder("a")

    verdict = stage.store.acquire(first, ticket_ttl=2 * LEASE)
    assert (kind(verdict), verdict.cause, verdict.lasts) == ("wait", cause, pause * 1000)
    stage.wait(pause - 0.5)
    assert stage.renew_tickets(LOCK) == []
    stage.wait(1)
    assert kind(stage.store.acquire(second)) == "wait"
    assert kind(stage.store.acquire(first)) == "granted"


def test_of_two_tickets_that_keep_each_others_lock_the_heartbeat_calls_the_older(stage):
    older = stage.receive(stage.message("allow"), "a", Lock("b", shared=True))
    younger = stage.receive(stage.message("allow"), "b", Lock("a", shared=True))
    stage.store.acquire(blocker := stage.holder("b"))
    stage.ask(younger)
    older.holder.ticket = "1"  # It stood in another line first.
    stage.store.release(blocker)
    assert [stage.ask(older), stage.ask(younger)] == ["wait", "wait"]

    def called():
        standing = stage.store.renew_tickets(WAITER, {LOCK: True, keys.lock("b"): True}, LEASE)
        return [token for token, _, is_kept in standing.reserved if not is_kept]

    assert called() == [token(older)]
    stage.ask(older)
    assert stage.ask(older) == "granted"


# Lost runs


@pytest.mark.parametrize("how", ["killed child", "silent worker"])
def test_whether_a_lost_run_runs_again(stage, how):
    expected = {  # The policy, acks_late, and when another call was made.
        ("join", False, None): "lost",
        ("join", True, None): "granted",
        ("join", False, "queued"): "granted",
        ("join", False, "running"): "granted",
        ("raise", False, "running"): "lost",
        ("rerun", False, "queued"): "granted",
        ("rerun", False, "running"): "lost",
        ("latest", False, None): "lost",
        ("latest", True, None): "granted",
        ("wait", False, None): "lost",
        ("wait", True, None): "granted",
        ("allow", False, None): "lost",
        ("allow", True, None): "granted",
    }

    def verdict(policy, acks_late, called_while):
        stage.reset()
        message = stage.send(policy, acks_late=acks_late)
        if called_while == "queued":
            stage.claim(stage.message(policy))
        running = stage.start(message)
        if called_while == "running":
            stage.claim(stage.message(policy))
        if how == "killed child":
            stage.finish(running, "died")
        else:
            stage.wait(11)
        return outcome(stage, message, is_redelivered=True)

    assert {case: verdict(*case) for case in expected} == expected


def test_a_job_that_kills_its_worker_is_tried_three_times(stage):
    message, dead = stage.send(acks_late=True), []
    for worker in ("one", "two", "three"):
        dead.append(stage.start(message, waiter=f"{worker}/1/a").verdict.dead_worker)
        stage.wait(11)

    assert dead == [None, "one", "two"]
    assert stage.deliver(message).verdict == Lost("three", 3)


def test_a_grant_whose_reply_was_lost_is_no_try(stage):
    delivery = stage.start(stage.send())
    stage.wait(11)

    assert stage.ask(delivery) == "granted"
    assert delivery.verdict.dead_worker is None


@pytest.mark.parametrize("policy", ["join", "latest"])
def test_a_message_without_a_claim_learns_its_run_from_a_repeated_request(stage, policy):
    sent = stage.message(policy)
    unheard = stage.start(sent)
    again = stage.receive(sent)
    again.holder = unheard.holder

    assert stage.ask(again) == "granted"
    assert (again.message.run_name, again.message.rank) == (sent.call, unheard.message.rank)


def test_a_message_that_dies_after_its_retry_was_sent_does_not_start_again(stage):
    running = stage.start(stage.send())
    retry = stage.publish(stage.retry_of(running.message))
    stage.wait(11)
    stage.finish(stage.start(retry))

    assert outcome(stage, running.message, is_redelivered=True) == "lost"


def test_a_run_that_redis_had_forgotten_counts_as_joined(stage):
    running = stage.start(stage.send())
    stage.flush()
    assert stage.renew(running)
    stage.finish(running, "died")
    stage.wait(11)

    assert outcome(stage, running.message, is_redelivered=True) == "granted"


def test_a_follower_that_was_dropped_is_owed_a_run(stage):
    first, follower = stage.send(requires=None), stage.send(requires=None, needs_own_id=True)
    stage.wait(2 * 3600)
    stage.start(first)
    assert outcome(stage, follower) == "joined"
    stage.wait(11)

    assert outcome(stage, first, is_redelivered=True) == "granted"


def test_a_lost_message_that_joins_its_retry_is_over(stage):
    running = stage.start(stage.send(requires=None))
    stage.publish(stage.retry_of(running.message, delay=60))
    stage.wait(11)

    assert kind(stage.deliver(running.message, is_redelivered=True).verdict) == "joined"
    assert stage.runs() == "backoff"


# Markers


@pytest.mark.parametrize(
    ("copy_came", "verdict"), [(None, "granted"), ("before", "copy"), ("during", "copy")]
)
def test_a_message_is_forgotten_once_acknowledged_unless_it_has_a_copy(stage, copy_came, verdict):
    message = stage.send()
    if copy_came == "before":
        copy = stage.receive(message, is_redelivered=True)
        stage.ask(copy, reserve=True)
        stage.store.release(copy.holder)
    running = stage.start(message)
    if copy_came == "during":
        stage.deliver(message, waiter=OTHER)
    stage.finish(running)
    assert kind(stage.deliver(message).verdict) == "copy"

    stage.store.renew_tickets(OTHER, {JOB: False}, ticket_ttl=0)
    stage.store.delete_markers([message.call])
    assert outcome(stage, message) == verdict


def test_a_sender_may_use_one_name_twice(stage):
    message = stage.message(name_may_repeat=True)

    assert [outcome(stage, message), outcome(stage, message)] == ["granted", "granted"]


def test_what_a_follower_takes_from_a_run_that_is_over(stage):
    expected = {  # The run's outcome, followable and readable; and what the follower wants.
        ("succeeded", True, True, "value"): "reads",
        ("succeeded", True, False, "value"): "granted",
        ("succeeded", True, False, "outcome"): "follow",
        ("succeeded", False, True, "outcome"): "granted",
        ("failed", True, True, "outcome"): "reads",
        ("failed", True, False, "outcome"): "granted",
        ("failed", False, False, None): "joined",
        ("discarded", True, True, None): "granted",
    }

    def verdict(ending, followable, readable, wants):
        stage.reset()
        running = stage.start(stage.send())
        follower = stage.send(needs_own_id=True, requires=wants)
        stage.finish(running, ending, followable=followable, readable=readable)
        found = stage.deliver(follower).verdict
        return "reads" if getattr(found, "must_read", False) else kind(found)

    assert {case: verdict(*case) for case in expected} == expected


@pytest.mark.parametrize(("countdown", "verdict"), [(30, "joined"), (90, "send")])
def test_min_interval_holds_for_a_call_that_falls_due_inside_it(stage, countdown, verdict):
    stage.finish(stage.start(stage.send(min_interval=60)))

    assert kind(stage.claim(stage.message(min_interval=60, delay=countdown))) == verdict


def test_min_interval_holds_for_a_message_that_was_sent_before_it_began(stage):
    later = stage.send(min_interval=60, delay=30)
    stage.finish(stage.start(stage.send(min_interval=60)))
    stage.wait(30)

    assert outcome(stage, later) == "follow"

"""``locks``: different jobs that share a resource wait for each other, and all run."""

import random
from collections import Counter

import pytest
from celery import shared_task

from celery_singleton_lock import Lock, SingletonTask, hold
from tests.support import TIMEOUT, journal, max_overlap
from tests.support.lines import in_line, wait_for_tickets


def locking(*locks, on_duplicate="allow", **options):
    return shared_task(base=SingletonTask, on_duplicate=on_duplicate, locks=locks, **options)


@locking("account:{account}")
def charge(account, gate=None):
    journal.work(account, gate=gate, seconds=0.01)


@locking("account:{customer}", on_duplicate="join")
def refund(customer, order):
    journal.work(customer, seconds=0.01)


@locking("account:{account}", bind=True)
def fail_and_retry(self, account):
    journal.work(account)
    if self.request.retries:
        raise ValueError("declined")
    raise self.retry(countdown=0)


@locking(Lock("api", limit=3))
def call_api(name):
    journal.work(name, gate=name)


@locking(Lock("api", limit=2))
def call_api_gently(name):
    journal.work(name, gate=name)


@locking(Lock("everyone", limit=3), Lock("tenant:{tenant}", limit=2))
def export(tenant, gate=None):
    journal.work(tenant, gate=gate, seconds=0.03)


@locking(Lock("catalog", shared=True))
def read(name):
    journal.work(name, gate=name)


@locking("catalog")
def write(name):
    journal.work(name, gate=name)


@locking("account:{source}", "account:{target}")
def transfer(source, target):
    journal.work(source + target, seconds=0.01)


@locking("table:{target}", Lock("table:{source}", shared=True))
def copy(source, target):
    journal.work(source + target, seconds=0.01)


def finish(results):
    for result in results:
        result.get(TIMEOUT)


def labels():
    return [run.label for run in journal.runs()]


@pytest.mark.core
@pytest.mark.worker(count=2, concurrency=2)
def test_two_tasks_that_share_a_lock_never_overlap_and_all_run(celery_setup):
    results = [call for order in range(15) for call in (charge.delay(7), refund.delay("7", order))]
    finish(results)

    assert sorted(run.task_id for run in journal.runs()) == sorted(result.id for result in results)
    assert journal.max_overlap() == 1
    fences = [run.fence for run in journal.runs()]
    assert fences == sorted(set(fences))


def test_a_lock_holds_up_only_the_jobs_that_name_it_and_their_duplicates_still_join(celery_setup):
    charge.delay(7, gate="go")
    journal.wait_started()
    waiting = in_line(celery_setup, refund.delay(7, order=1))

    refund.delay(8, order=1).get(TIMEOUT)
    assert refund.delay(7, order=1).id == waiting.id
    assert labels() == [7, 8]
    journal.open("go")
    waiting.get(TIMEOUT)
    assert labels() == [7, 8, 7]


def test_a_retry_and_a_failure_each_pass_the_lock_on(celery_setup):
    with hold("account:7"):
        failing = in_line(celery_setup, fail_and_retry.delay(7))
        behind = in_line(celery_setup, charge.delay(7))

    with pytest.raises(ValueError, match="declined"):
        failing.get(TIMEOUT)
    charge.delay(7).get(TIMEOUT)
    assert [run.task_id for run in journal.runs()[:3]] == [failing.id, behind.id, failing.id]


@pytest.mark.worker(count=2, pool="threads")
def test_a_limit_of_three_admits_exactly_three_at_a_time(celery_setup, redis_server):
    results = [call_api.delay(f"call {n}") for n in range(8)]
    first, *_ = journal.wait_started(count=3)
    wait_for_tickets(redis_server.client, 5)
    journal.open(first.label)
    journal.wait_started(count=4)
    wait_for_tickets(redis_server.client, 4)

    assert len(journal.running()) == 3
    journal.open_all()
    finish(results)
    assert journal.max_overlap() == 3


def test_where_limits_differ_the_smallest_applies(celery_setup):
    call_api_gently.delay("gentle")
    call_api.delay("second")
    journal.wait_started(count=2)
    in_line(celery_setup, call_api.delay("third"))
    in_line(celery_setup, call_api.delay("fourth"))
    journal.open("gentle")
    journal.wait_started(count=4)

    assert {run.label for run in journal.running()} == {"second", "third", "fourth"}


def test_a_flooded_tenant_leaves_the_rest_of_a_global_limit_to_others(celery_setup, redis_server):
    flood = [export.delay("flood", gate="go") for _ in range(30)]
    journal.wait_started(count=2)
    wait_for_tickets(redis_server.client, 28)

    finish([export.delay(tenant) for tenant in ("small", "small", "tiny")])
    assert len(journal.runs("flood")) == 2
    journal.open("go")
    finish(flood)
    assert (journal.max_overlap("flood"), journal.max_overlap()) == (2, 3)


@pytest.mark.worker(count=2, concurrency=3)
def test_several_flooded_tenants_take_turns_at_a_global_limit(celery_setup, redis_server):
    gates = [f"{tenant}{number}" for tenant in "abc" for number in range(15)]
    results = [export.delay(gate[0], gate=gate) for gate in gates]
    gate_of = {result.id: gate for result, gate in zip(results, gates, strict=True)}
    wait_for_tickets(redis_server.client, 42)
    results.append(in_line(celery_setup, export.delay("small")))
    for ended in range(4):  # One permit frees at a time, so the jobs start in the line's order.
        journal.open(gate_of[journal.wait_started(count=3 + ended)[ended].task_id])
    journal.wait_started(count=7)
    journal.open_all()
    finish(results)

    # Ahead of it: three that ran, and three that had their tenant's permit.
    assert labels().index("small") == 6
    assert all(Counter(labels()[:24])[tenant] >= 4 for tenant in "abc"), labels()
    assert max(journal.max_overlap(tenant) for tenant in "abc") == 2
    assert journal.max_overlap() == 3


@pytest.mark.core
def test_readers_overlap_a_writer_is_alone_and_later_readers_cannot_pass_it(celery_setup):
    results = [read.delay(f"early {n}") for n in range(3)]
    journal.wait_started(count=3)
    results.append(in_line(celery_setup, write.delay("writer")))
    results += [in_line(celery_setup, read.delay(f"late {n}")) for n in range(3)]
    for n in range(3):
        journal.open(f"early {n}")
    journal.wait_started("writer")
    journal.open("writer")
    journal.wait_started(count=7)
    journal.open_all()
    finish(results)

    runs = journal.runs()
    early, writer, late = runs[:3], runs[3], runs[4:]
    assert writer.label == "writer"
    assert max(run.end for run in early) < writer.start < writer.end < late[0].start
    assert (max_overlap(early), max_overlap(late)) == (3, 3)


@pytest.mark.worker(count=2, concurrency=3)
def test_transfers_in_a_circle_never_deadlock(celery_setup):
    pairs = ["ab", "bc", "ca", "ba", "aa"] * 10
    random.Random(1).shuffle(pairs)
    finish([transfer.delay(*pair) for pair in pairs])

    assert Counter(labels()) == Counter(pairs)
    for account in "abc":
        assert max_overlap(run for run in journal.runs() if account in run.label) == 1


def test_a_job_is_in_no_ones_way_at_a_lock_that_it_has_not_reached(celery_setup):
    with hold("account:b"):
        result = in_line(celery_setup, transfer.delay("b", "c"))
        charge.delay("c").get(TIMEOUT)
        assert labels() == ["c"]

    result.get(TIMEOUT)


def test_a_job_with_two_locks_is_not_starved_by_jobs_that_need_only_one(celery_setup):
    with hold("account:b"):
        in_line(celery_setup, transfer.delay("a", "b"))
        later = [in_line(celery_setup, charge.delay(account)) for account in "ab"]
    finish(later)

    assert labels()[0] == "ab"


@pytest.mark.worker(count=2, concurrency=3)
def test_jobs_that_line_up_for_two_locks_in_opposite_orders_never_deadlock(
    celery_setup, redis_server
):
    # Each is given the table that it writes, and then finds that the other has the one it reads.
    pairs = ["ab", "ba"] * 10 + ["ab", "bc", "ca", "aa"] * 5
    with hold("table:a", "table:b", "table:c"):
        results = [copy.delay(*pair) for pair in pairs]
        wait_for_tickets(redis_server.client, len(pairs))
    finish(results)

    runs = journal.runs()
    assert Counter(labels()) == Counter(pairs)
    for writer in runs:
        others = (run for run in runs if run is not writer and writer.label[1] in run.label)
        assert all(max_overlap([writer, other]) == 1 for other in others)

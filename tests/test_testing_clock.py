"""The test helpers' clock: calls wait in memory, and the real scripts say when each runs."""

from datetime import timedelta

import pytest
from celery import Celery, chord, current_app, group, signals

from celery_singleton_lock import Lock, LockUnavailable, SingletonTask, hold
from celery_singleton_lock.testing import SingletonLocks


class Bench(SingletonLocks):
    """An app whose servers do not exist. ``runs`` has each start's time and arguments."""

    def __init__(self, nowhere):
        self.app = Celery("users", broker=nowhere, backend=nowhere, set_as_current=False)
        self.runs = []

    def task(self, then=None, **options):
        def body(task, *args):
            self.runs.append((round((self.app.now() - self.start).total_seconds(), 3), *args))
            return then(task, *args) if then else args

        options = {"base": SingletonTask, "bind": True, "shared": False, **options}
        return self.app.task(name=f"t{len(self.app.tasks)}", **options)(body)


@pytest.fixture
def bench(tmp_path):
    Celery("other", broker="memory://").set_default()  # A message that strays ends there.
    with Bench(f"redis+socket://{tmp_path}/none.sock") as bench:
        bench.queue_calls(bench.app)
        bench.start = bench.app.now()
        yield bench


def call_at(bench, task, *times):
    for before, at in zip((0, *times), times, strict=False):
        bench.advance(at - before)
        task.delay()
    bench.advance(timedelta(days=1))
    return [at for (at,) in bench.runs]


@pytest.mark.parametrize(
    ("options", "calls", "starts"),
    [
        ({}, [0, 0, 1], [0, 0, 1]),
        ({"min_interval": 60}, [0, 1, 59.999, 60], [0, 60]),
        ({"debounce": 5, "on_duplicate": "latest"}, [0, 4, 8], [13]),
        ({"debounce": 5, "on_duplicate": "latest", "max_wait": 10}, [0, 4, 8, 12], [10, 17]),
        ({"debounce": 5, "on_duplicate": "rerun"}, [0, 4, 8], [5, 13]),
        ({"min_interval": 60, "on_duplicate": "rerun"}, [0, 1, 2, 130], [0, 60, 130]),
        ({"min_interval": 60, "on_duplicate": "latest"}, [0, 1, 2], [0, 60]),
        ({"min_interval": 60, "on_duplicate": "wait"}, [0, 1, 2], [0, 60, 120]),
    ],
)
def test_jobs_start_when_their_options_say(bench, options, calls, starts):
    assert call_at(bench, bench.task(**options), *calls) == starts


@pytest.mark.parametrize(("burst", "starts"), [(1, [0, 0.1, 0.2, 0.3]), (3, [0, 0, 0, 0.1])])
def test_a_rate_spaces_one_customers_jobs_and_not_anothers(bench, burst, starts):
    api = Lock("api:{args[0]}", rate="10/s", burst=burst)
    task = bench.task(locks=[api])
    for number in range(4):
        task.delay("a", number)
    task.delay("b", 0)
    bench.advance(1)

    assert [at for at, customer, _ in bench.runs if customer == "a"] == starts
    assert (0, "b", 0) in bench.runs


def test_a_hold_does_not_wait_for_a_rate_while_the_clock_stands(bench):
    def start():
        with hold(Lock("api", rate="1/m")):
            pass

    start()
    with pytest.raises(LockUnavailable, match=r"waited \d\.\d s: the rate"):
        start()
    bench.advance(60)
    start()


def test_calls_that_are_queued_share_one_run_and_its_result(bench):
    task = bench.task()
    first, second = task.delay(7), task.delay(7)
    assert (second.joined, first.state, bench.runs) == (True, "PENDING", [])

    bench.advance()
    assert (first.get(1), second.get(1), bench.runs) == ([7], [7], [(0, 7)])


def test_calls_during_a_run_make_one_rerun_after_it(bench):
    task = bench.task(on_duplicate="rerun")
    with bench.running(task, 7):
        for _ in range(3):
            task.delay(7)
            bench.advance(3600)
    bench.advance()

    assert bench.runs == [(3 * 3600, 7)]


def test_jobs_wait_in_order_for_a_lock_that_the_test_holds_past_its_lease(bench):
    task = bench.task(locks=["a"])
    with hold("a", app=bench.app) as lease:
        for number in range(3):
            task.delay(number)
        bench.advance(100)
        assert lease.held
    bench.advance()

    assert bench.runs == [(100, 0), (100, 1), (100, 2)]


def test_a_retry_comes_after_its_countdown_and_calls_join_it(bench):
    def once_more(task):
        if not task.request.retries:
            raise task.retry(countdown=30)

    assert call_at(bench, bench.task(once_more), 0, 10) == [0, 30]


def test_workflows_run_with_ordinary_tasks_in_them(bench):
    double = bench.task(lambda _, n: 2 * n, locks=lambda: ["a"])
    total = bench.task(lambda _, numbers: sum(numbers), base=bench.app.Task)
    result = (chord(group(double.s(1), double.s(2)), total.s()) | double.s()).delay()
    with bench.held("a"):
        bench.advance(1)
    bench.advance()

    assert result.get(1) == 12
    assert {at for at, _ in bench.runs} == {1}


def test_headers_from_a_signal_count(bench):
    def add_tenant(headers, **_):
        headers["tenant"] = tenant

    task = bench.task()
    signals.before_task_publish.connect(add_tenant)
    try:
        for tenant in "aab":  # noqa: B007 - the receiver reads it
            task.delay()
    finally:
        signals.before_task_publish.disconnect(add_tenant)
    bench.advance()

    assert len(bench.runs) == 2


def test_a_jobs_error_is_its_result_and_is_raised_where_eager_errors_are(bench):
    task = bench.task(lambda task: bench.advance(1))
    result = task.delay()
    bench.advance()
    assert isinstance(result.result, RuntimeError)

    bench.app.conf.task_eager_propagates = True
    task.delay()
    with pytest.raises(RuntimeError, match="running"):
        bench.advance()
    bench.advance()
    assert len(bench.runs) == 2


def test_the_app_is_as_it_was_afterwards():
    app = Celery(broker="memory://", backend="rpc://", set_as_current=False)
    app.conf.task_always_eager = True
    backend, other = app.backend, Celery("other", broker="memory://")
    with SingletonLocks() as locks:
        with pytest.raises(RuntimeError, match="queue_calls"):
            locks.advance(1)
        locks.queue_calls(app)
        locks.advance(3600)
        later = app.now()

    assert (app.conf.task_always_eager, app.backend) == (True, backend)
    assert app.now() < later
    assert current_app.main == other.main

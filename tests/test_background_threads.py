"""Background threads start in one module, and end when told to, but never while they have work."""

import ast
import threading

import pytest

from celery_singleton_lock.runtime import threads
from harness.binaries import ROOT
from tests.support import TIMEOUT, wait_until


def alive(name):
    return [each for each in threading.enumerate() if each.name == f"singleton-{name}"]


def test_a_thread_ends_in_the_middle_of_a_long_pause_and_cleans_up():
    stepped, should_end, cleaned_up = (threading.Event() for _ in range(3))
    threads.repeat(
        lambda: stepped.set() or 3600, should_end.is_set, name="paused", then=cleaned_up.set
    )
    assert stepped.wait(TIMEOUT)

    should_end.set()

    assert cleaned_up.wait(TIMEOUT)
    wait_until(lambda: not alive("paused"), "the thread to end")


def test_an_on_demand_thread_outlives_a_worker_while_it_has_work_and_starts_again():
    work, steps = ["a lease"], []

    def run(until):
        threads.repeat(lambda: steps.append(1) or 0.01, until, name="on-demand")

    thread = threads.OnDemandThread(run, lambda: bool(work))
    for _ in range(2):
        thread.ensure_running()
        thread.ensure_running()
        assert len(alive("on-demand")) == 1

        threads.end_idle_threads()
        steps.clear()
        wait_until(lambda: len(steps) > 2, "the thread to go on")
        work.clear()
        wait_until(lambda: not alive("on-demand"), "the thread to end")
        work.append("another lease")


def test_a_call_that_fails_does_not_stop_later_calls():
    calls, made = threads.CallQueue(limit=3), []
    for call in (lambda: made.append("dropped"), lambda: made.append(1), [].pop):
        calls.add(call)
    calls.add(lambda: made.append(2))

    calls.run_all()

    assert (made, len(calls)) == ([1, 2], 0)


def test_a_write_stays_first_until_it_is_confirmed_and_a_faulty_one_is_dropped():
    writes, errors, tries = threads.WriteQueue(), [None, KeyError(), OSError(), None], []
    for write in "abc":
        writes.add(write)

    def send(write):
        tries.append((write, len(writes)))
        if error := errors.pop():
            raise error

    with pytest.raises(OSError):  # noqa: PT011
        writes.send_all(send, retry_on=OSError)
    assert writes.pending() == ["b", "c"]
    writes.send_all(send, retry_on=OSError)

    assert (tries, len(writes)) == ([("a", 3), ("b", 2), ("b", 2), ("c", 1)], 0)


#: What starts a thread or a greenlet, in the standard library, gevent and eventlet.
STARTERS = {
    "Thread", "Timer", "start_new_thread", "ThreadPoolExecutor", "ThreadPool", "to_thread",
    "run_in_executor", "Greenlet", "spawn", "spawn_n", "spawn_later", "spawn_after", "spawn_raw",
}  # fmt: skip


def starts_a_thread(source):
    """Whether it calls one of those, derives a class from one, or imports one by name."""
    used = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call):
            used.append(ast.unparse(node.func))
        elif isinstance(node, ast.ClassDef):
            used += map(ast.unparse, node.bases)
        elif isinstance(node, ast.ImportFrom):
            used += (alias.name for alias in node.names)
    return any(name.rpartition(".")[2] in STARTERS for name in used)


def test_only_one_module_starts_threads():
    package = ROOT / "celery_singleton_lock"
    found = [path for path in package.rglob("*.py") if starts_a_thread(path.read_text())]

    assert found == [package / "runtime" / "threads.py"]


@pytest.mark.parametrize(
    "source",
    [
        "threading.Timer(1, f).start()",
        "from threading import Thread as T",
        "class Mine(threading.Thread): pass",
        "gevent.spawn(f)",
    ],
)
def test_the_check_finds_each_way_to_start_one(source):
    assert starts_a_thread(source)

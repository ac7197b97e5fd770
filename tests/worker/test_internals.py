"""Pins each private name of Celery's in ``internals.py`` and ``worker/patches/``."""

import ast
import copy
import inspect
import threading
from collections import deque
from pathlib import Path

import celery
import pydantic
import pytest
from celery import Celery, Task, _state, bootsteps, shared_task, signals
from celery.worker import state
from celery.worker.control import Panel, inspect_command
from kombu.asynchronous.semaphore import LaxBoundedSemaphore

from celery_singleton_lock.patches import internals
from celery_singleton_lock.worker import patches
from celery_singleton_lock.worker.patches import control as control_patches
from celery_singleton_lock.worker.patches.consumer import PoolSubmitter
from celery_singleton_lock.worker.patches.requests import context_of
from celery_singleton_lock.worker.patches.worker_state import WorkerState
from tests.support import TIMEOUT, journal, wait_until

pytestmark = [pytest.mark.core, pytest.mark.worker(count=0)]

#: What the worker's main process has seen.
seen = {"diverted": [], "requests": {}}


class Probe(bootsteps.StartStopStep):
    """Uses the patches as the library does. A request whose id starts with "held" is held."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer, **kwargs):
        super().__init__(consumer, **kwargs)
        seen["pool"], seen["state"] = PoolSubmitter(consumer), WorkerState(consumer)
        seen["pool"].intercept_with(self.gate)

    def gate(self, request):
        seen["diverted"].append(request.id)
        seen["requests"][request.id] = request
        return request.id.startswith("held")


@signals.worker_init.connect
def install_probe(sender, **_):
    if sender.app.conf.get("probe"):
        sender.app.steps["consumer"].add(Probe)
        control_patches.intercept_revokes.install(
            lambda _, *heard: journal.work("revoke", heard=heard)
        )


@inspect_command()
def probe(panel, action, task_id=None):
    request = seen["requests"].get(task_id)
    if action == "diverted":
        return seen["diverted"]
    if action == "context":
        return described(context_of(request))
    method = getattr(seen["pool"], action, None) or getattr(seen["state"], action)
    if action in ("active_requests", "queued"):
        return [each.id for each in method()]
    return method(*[request] if request else [])


def described(context):
    names = ("id", "args", "kwargs", "retries", "parent_id", "called_directly", "headers")
    workflow = ("callbacks", "errbacks", "chain", "chord", "group")
    return copy.deepcopy({name: getattr(context, name) for name in names + workflow})


@shared_task(bind=True)
def plain(self, *args, gate=None):
    journal.work(gate=gate)
    return described(self.request)


@pytest.fixture
def ask(celery_setup):
    celery_setup.start_worker(settings={"probe": True}, concurrency=1)
    # Under gevent a worker says that it is ready before it listens for commands.
    wait_until(lambda: celery_setup.app.control.ping(limit=1), "the worker to answer commands")

    def ask(action, task_id=None):
        arguments = {"action": action, "task_id": task_id}
        (reply,) = celery_setup.app.control.broadcast(
            "probe", arguments, reply=True, limit=1, timeout=TIMEOUT
        )
        (answer,) = reply.values()
        assert not (isinstance(answer, dict) and "error" in answer), answer
        return answer

    return ask


def send(ask, task_id, *args, **options):
    result = plain.apply_async(args, task_id=task_id, **options)
    wait_until(lambda: task_id in ask("diverted"), "the gate to see the request")
    return result


def test_every_underscored_name_in_internals_is_one_that_this_file_pins():
    of_brokers = ("kombu_", "rate_limits")  # tests/worker/brokers/ pins the names in these.
    paths = [
        p for p in Path(patches.__file__).parent.glob("*.py") if not p.name.startswith(of_brokers)
    ]
    paths.append(Path(internals.__file__))
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    names = {node.value for node in nodes if isinstance(node, ast.Constant)} | {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self"
    }

    private = {name for name in names if isinstance(name, str) and name.startswith("_")}
    assert private - {"__name__", "__module__", "__mro__", "__self__"} == {
        *("_pool", "_cache", "_write_to"),  # by brokers/test_holding.py, after a lost connection
        *("_busy_workers", "_is_alive", "_accept_callback"),  # by test_worker_faults.py, likewise
        "_tls",  # by test_testing_clock.py, in a chord and after the fixture
        "__header__",
        "_decorated",
        "_dump_pydantic_arguments",
        "_get_active_apps",
        "_is_owned",  # by test_lock_order.py
        "_payload",
        "_task_from_fun",
        "_waiting",
    }


def test_only_a_class_that_the_decorator_made_is_marked_decorated():
    class Written(Task):
        def run(self):
            pass

    made = Celery(set_as_current=False).task(described, base=Written, lazy=False)

    assert internals.is_decorated(type(made))
    assert not internals.is_decorated(Written)


class Account(pydantic.BaseModel):
    number: int


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_models_are_dumped_as_apply_async_dumps_them(serializer, monkeypatch):
    app, sent = Celery(set_as_current=False, broker="memory://"), []
    monkeypatch.setattr(app, "send_task", lambda _, *arguments, **__: sent.extend(arguments))

    @app.task(pydantic=True, serializer=serializer, lazy=False)
    def sync(account: Account, other: Account):
        pass

    args, kwargs = (Account(number=1),), {"other": Account(number=2)}
    sync.apply_async(args, kwargs)
    dumped = internals.dump_models(sync, args, kwargs, serializer)

    assert (list(dumped[0]), dumped[1]) == (list(sent[0]), sent[1])
    assert hasattr(sync, "_dump_pydantic_arguments") == (celery.version_info >= (5, 7))


def test_a_thread_with_no_current_app_finds_the_only_one_defined(monkeypatch):
    app, found = Celery("only"), []
    assert app in _state._get_active_apps()
    monkeypatch.setattr(_state, "_get_active_apps", lambda: [app])
    monkeypatch.setattr(_state, "default_app", None)

    def look():
        found.extend([_state.get_current_app().main, internals.current_app()])

    thread = threading.Thread(target=look)
    thread.start()
    thread.join()

    assert found == ["default", app]


@pytest.mark.parametrize("name", ["revoke", "terminate"])
def test_revoke_commands_are_in_the_panel_and_take_a_task_id(name):
    assert "task_id" in inspect.signature(Panel.data[name]).parameters


def test_the_workers_state_has_the_collections_that_the_library_reads():
    assert "no such id" not in state.revoked
    assert isinstance(state.revoked_stamps, dict)
    assert list(state.reserved_requests) == list(state.active_requests) == []


def test_the_pools_semaphore_keeps_its_waiters_in_a_deque_of_calls():
    semaphore = LaxBoundedSemaphore(0)

    semaphore.acquire(print, "request")

    assert semaphore._waiting == deque([(print, ("request",), {})])


@pytest.mark.leaves_keys
def test_the_gate_sees_each_request_when_it_is_due(ask):
    plain.apply_async(task_id="not due", countdown=600)
    results = [send(ask, "now"), send(ask, "later", countdown=0.1)]

    assert [result.get(TIMEOUT)["id"] for result in results] == ["now", "later"]
    assert ask("diverted") == ["now", "later"]


def test_a_held_request_overtakes_only_later_arrivals_and_can_be_taken_out(ask):
    send(ask, "running", kwargs={"gate": "go"})
    journal.wait_started()
    _, _, queued = send(ask, "earlier"), send(ask, "held"), send(ask, "later")

    assert ask("free_slots") == -3
    ask("unreserve", "held")
    assert (ask("free_slots"), ask("queued")) == (-2, ["earlier", "later"])
    ask("submit", "held")
    assert ask("queued") == ["earlier", "held", "later"]
    assert (ask("is_active", "held"), ask("is_active", "running")) == (False, True)
    assert ask("active_requests") == ["running"]
    ask("take_out", "held")
    assert ask("queued") == ["earlier", "later"]
    ask("submit", "held")

    journal.open("go")
    queued.get(TIMEOUT)
    wait_until(lambda: ask("free_slots") == 1, "every request to leave the pool")
    assert sorted(run.task_id for run in journal.runs()) == ["earlier", "held", "later", "running"]
    assert ask("accepted_count") == 4


def control(celery_setup, command, *arguments):
    (reply,) = getattr(celery_setup.app.control, command)(
        *arguments, reply=True, limit=1, timeout=TIMEOUT
    )
    assert all("ok" in answer for answer in reply.values()), reply


@pytest.mark.worker(args=["--autoscale=2,1", "--prefetch-multiplier=4"])
def test_the_count_of_slots_follows_the_autoscalers_maximum(celery_setup, ask):
    counts = [(ask("free_slots"), ask("prefetch_count"))]
    for most in (5, 1):
        control(celery_setup, "autoscale", most, 1)
        counts.append((ask("free_slots"), ask("prefetch_count")))

    assert counts == [(2, 8), (5, 20), (1, 4)]


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
@pytest.mark.worker(args=["--prefetch-multiplier=4"])
def test_the_count_of_slots_follows_a_pool_that_grows_and_shrinks(celery_setup, ask):
    control(celery_setup, "pool_grow", 2)
    assert (ask("free_slots"), ask("prefetch_count")) == (3, 12)

    control(celery_setup, "pool_shrink", 1)
    assert (ask("free_slots"), ask("prefetch_count")) == (2, 8)


@pytest.mark.leaves_keys
def test_a_forgotten_request_is_unknown_to_the_worker(celery_setup, ask):
    def known():
        (tasks,) = (
            celery_setup.app.control.inspect(timeout=TIMEOUT, limit=1).query_task("held").values()
        )
        return list(tasks)

    send(ask, "held")
    assert known() == ["held"]

    ask("forget", "held")

    assert known() == []


def test_the_main_process_reads_a_request_as_its_task_will(ask):
    options = {"link": plain.si(), "link_error": plain.si(), "chain": [plain.si()]}

    result = send(ask, "first", 7, headers={"tenant": "a"}, parent_id="parent", **options)

    context = ask("context", "first")
    assert all(context[name] for name in ("callbacks", "errbacks", "chain"))
    in_the_task = result.get(TIMEOUT)
    assert context.pop("headers")["tenant"] == in_the_task.pop("headers")["tenant"] == "a"
    assert context == in_the_task


def test_revokes_are_heard_with_their_ids_and_stamps(celery_setup, ask):
    control = celery_setup.app.control

    control.revoke("one")
    control.revoke(["a", "b"])
    control.broadcast("terminate", {"signal": "SIGTERM", "task_id": "c"})
    control.revoke_by_stamped_headers({"batch": "7"})
    control.broadcast("revoke_by_stamped_headers", {"headers": ["day=monday"]})

    assert [run.details["heard"] for run in journal.wait_ended("revoke", 5)] == [
        *([ids, {}] for ids in (["one"], ["a", "b"], ["c"])),
        [[], {"batch": "7"}],
        [[], {"day": "monday"}],
    ]
    assert ask("revoked_stamps") == {"batch": ["7"], "day": ["monday"]}

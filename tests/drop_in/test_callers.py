"""What a caller sees. A test that takes ``side`` runs on the real package and on the drop-in."""

import inspect
import subprocess
import sys
import threading

import pytest
from celery import Celery, Task
from celery.app.trace import build_tracer
from hypothesis import given, settings
from hypothesis import strategies as st
from kombu.exceptions import EncodeError

from celery_singleton_lock import ConfigurationError
from celery_singleton_lock.config import review
from celery_singleton_lock.config.settings import Settings
from celery_singleton_lock.testing import SingletonLocks
from harness.binaries import ROOT
from tests.drop_in.tasks import LIBRARIES, SIDES, base_of, module_of, once_setting
from tests.project.test_docs import python, save_files
from tests.support import TIMEOUT
from tests.support.epochs import write_old_epoch

both_sides = pytest.mark.parametrize("side", SIDES)
both_libraries = pytest.mark.parametrize("library", LIBRARIES)


@pytest.fixture
def server(shared_server):
    shared_server.client.flushall()
    write_old_epoch(shared_server.client)
    return shared_server


@pytest.fixture
def app(server):
    with Celery(broker="memory://", set_as_current=False) as app:
        app.conf.update(ONCE=once_setting(server.url), singleton_backend_url=server.url)
        yield app


def echo(x, y=0):
    return x


def make(app, side, library, body=echo, name="f", **options):
    options.setdefault("base", base_of(side, library))
    return app.task(name=name, shared=False, lazy=False, **options)(body)


def once_key(server):
    (key,) = server.client.keys("qo_*")
    return key


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a{}' é", max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner)
        | st.sets(st.integers(), max_size=1)
        | st.dictionaries(st.text("ab{", max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


@both_libraries
@pytest.mark.usefixtures("same_examples")
def test_keys_equal_the_real_packages(library):
    def body(x, y=0, *rest, z=1, **more): ...

    chosen = [
        {},
        {"once": {"keys": []}, "unique_on": []},
        {"once": {"keys": ["x"]}, "unique_on": "x"},
    ]
    apps = {side: Celery(broker="memory://", set_as_current=False) for side in SIDES}
    pairs = [
        [make(apps[side], side, library, body, f"f{n}", **options) for side in SIDES]
        for n, options in enumerate(chosen)
    ]

    def key(task, args, kwargs):
        try:
            if library == "once":
                return task.get_key(args, kwargs)
            return task.generate_lock(task.name, args, kwargs)
        except TypeError:  # The call does not fit, or JSON cannot carry a set.
            return TypeError

    @settings(max_examples=150, deadline=None, database=None, derandomize=True)
    @given(
        st.lists(values, max_size=3), st.dictionaries(st.sampled_from("xyzw"), values, max_size=2)
    )
    def check(args, kwargs):
        for old, new in pairs:
            assert key(new, args, kwargs) == key(old, args, kwargs)

    check()


@both_libraries
def test_every_public_name_of_the_real_package_is_offered(library):
    def public(module):
        found = vars(module).items()
        return {name for name, value in found if name[0] != "_" and not inspect.ismodule(value)}

    old, new = (module_of(side, f"celery_{library}") for side in SIDES)
    assert public(old) == set(new.__all__)
    assert public(base_of("old", library)) <= set(dir(base_of("new", library)))


@both_sides
def test_once_counts_these_calls_as_duplicates(app, server, side):
    task = make(app, side, "once")
    task.delay(7)

    for args, kwargs in [(["7"], {}), ([], {"x": 7})]:
        with pytest.raises(module_of(side, "celery_once").AlreadyQueued) as caught:
            task.apply_async(args, kwargs)
    assert 3590 < caught.value.countdown <= 3600
    assert caught.value.message == f"Expires in {caught.value.countdown} seconds"
    refused = task.apply_async([7], once={"graceful": True})
    assert (refused.id, refused.state, refused.result) == (None, "REJECTED", None)
    assert task.delay(7, 0).id
    assert sorted(server.client.keys("qo_*")) == ["qo_f_x-7", "qo_f_x-7_y-0"]


@both_sides
@pytest.mark.parametrize(
    ("on_task", "on_call", "ttl"),
    [({}, {}, 500), ({"timeout": 700}, {}, 700), ({"timeout": 700}, {"timeout": 900}, 900)],
)
def test_a_timeout_is_the_keys_and_not_the_lease(app, server, side, on_task, on_call, ttl):
    app.conf.ONCE = once_setting(server.url, default_timeout=500)
    task = make(app, side, "once", once=on_task, lock_ttl=ttl)

    task.apply_async([1], once=on_call)

    assert ttl - 10 < server.client.ttl(once_key(server)) <= ttl
    assert side == "old" or task.singleton_lease_seconds == 30


@both_sides
def test_a_blocking_caller_waits_for_the_key(app, server, side):
    app.conf.ONCE = once_setting(server.url, blocking=True, blocking_timeout=TIMEOUT)
    task = make(app, side, "once")
    task.apply_async([1], once={"timeout": 0.15})

    assert task.delay(1).id


@pytest.mark.parametrize(("first", "second"), [SIDES, SIDES[::-1]])
def test_the_file_backend_shares_its_files(app, tmp_path, first, second):
    app.conf.ONCE = {
        "backend": "celery_once.backends.File",
        "settings": {"location": str(tmp_path)},
    }
    tasks = {}
    for side in SIDES:
        other = Celery(broker="memory://", set_as_current=False)
        other.conf.update(app.conf.changes)
        tasks[side] = make(other, side, "once")
    tasks[first].delay("é" * 30)

    with pytest.raises(module_of(second, "celery_once").AlreadyQueued):
        tasks[second].delay("é" * 30)
    assert tasks[second].apply_async(["é" * 30], once={"timeout": 0}).id
    tasks[second].apply(["é" * 30])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "url",
    [
        "redis://user:p%40ss@host:7000/3?socket_timeout=2",
        "rediss://host/x?db=4",
        "redis://host/1?ssl=true",
        "redis+socket:///a/b.sock?db=1",
    ],
)
def test_once_urls_are_read_alike(url):
    old, new = (module_of(side, "celery_once.backends.redis").parse_url(url) for side in SIDES)
    assert new == old


@both_sides
def test_singleton_counts_these_calls_as_duplicates(app, server, side):
    app.conf.update(singleton_key_prefix="mine*", singleton_lock_expiry=500)
    task, package = make(app, side, "singleton"), module_of(side, "celery_singleton")
    first = task.delay(7)

    assert task.delay(7).id == task.apply_async([7], task_id=first.id).id == first.id
    assert len({first.id, task.delay("7").id, task.delay(x=7).id}) == 3
    assert [490 < server.client.ttl(key) <= 500 for key in server.client.keys("mine*")] == [
        True
    ] * 3

    app.conf.singleton_raise_on_duplicate = True
    with pytest.raises(package.DuplicateTaskError, match=first.id) as caught:
        task.delay(7)
    assert caught.value.task_id == first.id

    package.clear_locks(app)
    assert task.delay(7).id != first.id


@both_sides
def test_singletons_methods_can_be_overridden(app, server, side):
    class Mine(base_of(side, "singleton")):
        lock_expiry = 700

        def on_duplicate(self, existing_task_id):
            return f"busy: {existing_task_id}"

    task = make(app, side, "singleton", base=Mine, unique_on=["x"])
    first = task.delay(1, 2)

    assert task.delay(x=1, y=3) == f"busy: {first.id}"
    assert 690 < server.client.ttl(task.generate_lock("f", [1])) <= 700
    task.release_lock(task_args=[1])
    assert task.delay(1).id != first.id


@both_sides
def test_singleton_takes_a_custom_backend(app, server, side):
    class InMemory(module_of(side, "celery_singleton.backends").RedisBackend):
        def __init__(self, url, keys):
            self.get, self.unlock = keys.get, keys.pop
            self.lock = lambda key, task_id, expiry: keys.setdefault(key, task_id) == task_id

    app.conf.update(
        singleton_backend_class=InMemory, singleton_backend_kwargs={"keys": (keys := {})}
    )
    task = make(app, side, "singleton")

    assert [task.delay(1).id] == [task.delay(1).id] == list(keys.values())


@pytest.mark.parametrize(
    "conf",
    [
        {"result_backend": "redis://results/1"},
        {"result_backend": "rediss://results/1"},
        {"result_backend": "redis://results/1", "singleton_backend_url": "redis://own/2"},
    ],
)
def test_singleton_chooses_the_same_url(conf):
    app = Celery(broker="redis://broker/0", set_as_current=False)
    app.conf.update(conf)

    old, new = (module_of(side, "celery_singleton.config").Config(app) for side in SIDES)
    assert new.backend_url == old.backend_url


@both_sides
@both_libraries
def test_an_eager_call_has_its_key_while_it_runs(app, side, library):
    app.conf.task_always_eager = True
    options = {"once": {"graceful": True}} if library == "once" else {}
    seen = []

    def body(x):
        seen.append(x)
        if x == "eager" and len(seen) < 5:
            task.delay(x)
        return x

    task = make(app, side, library, body, **options)

    assert (task.delay("eager").result, task.delay("eager").result) == ("eager", "eager")
    assert seen == ["eager", "eager"]


@both_libraries
def test_a_direct_call_needs_no_redis(library):
    app = Celery(broker="memory://", set_as_current=False)

    assert make(app, "new", library)(7) == 7


@both_sides
@both_libraries
def test_the_task_keeps_its_own_attributes_and_not_the_apps_class(server, side, library):
    class AppTask(Task):
        def __call__(self, *args, **kwargs):
            return "the app's"

    app = Celery(broker="memory://", task_cls=AppTask, set_as_current=False)
    app.conf.update(ONCE=once_setting(server.url), singleton_backend_url=server.url)
    task = make(app, side, library, limit=5, locks=3, debounce="yes")

    assert (task(7), task.limit, task.locks) == (7, 5, 3)
    assert task.apply_async([7], min_interval=1).id


@both_libraries
def test_doctor_names_only_the_options_that_a_drop_in_does_not_read(app, library):
    own = (
        {"once": {"graceful": True}} if library == "once" else {"unique_on": "x", "lock_expiry": 5}
    )
    make(app, "new", library, min_interval=5, **own)

    assert [each.found for each in review.ignored_input(app)] == [
        "f sets min_interval, but nothing locks it"
    ]


@both_libraries
def test_a_parameter_that_the_call_leaves_out_counts_as_its_default(app, server, library):
    task = make(app, "new", library, once={"keys": ["y"], "graceful": True}, unique_on="y")

    task.delay(1), task.delay(2, 0)

    assert len(server.client.keys("[qS]*")) == 1


@both_libraries
@pytest.mark.parametrize("method", ["lock_status", "cancel_job"])
def test_a_method_that_needs_more_than_a_key_says_so(app, library, method):
    with pytest.raises(ConfigurationError, match=rf"f has no {method}\(\): its"):
        getattr(make(app, "new", library), method)(1)


@both_sides
@both_libraries
def test_the_apps_own_settings_and_a_calls_own_options_are_left_alone(app, side, library):
    app.conf.SINGLETON_LOCK_TIMEOUT = 5

    assert make(app, side, library).apply_async([1], on_duplicate="wait").id


@both_sides
def test_a_once_backend_with_its_own_client_needs_no_url(server, side):
    class OwnClient(module_of(side, "celery_once.backends").Redis):
        def __init__(self):
            self._redis, self.blocking, self.blocking_timeout = server.client, False, 1

    app = Celery(broker="memory://", set_as_current=False)
    app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {}}

    make(app, side, "once", once_backend=OwnClient()).delay(1)

    assert once_key(server) == "qo_f_x-1"
    with pytest.raises(ConfigurationError):  # It has not been given a default address.
        Settings.of(app)


@both_libraries
def test_a_call_that_cannot_be_published_leaves_no_key(app, server, library):
    options = {"once": {"keys": ["x"]}} if library == "once" else {"unique_on": "x"}
    task = make(app, "new", library, **options)

    with pytest.raises(EncodeError):
        task.delay(1, threading.Lock())

    assert server.client.keys("[qS]*") == []


@pytest.mark.parametrize(
    ("library", "conf", "message"),
    [
        ("once", {}, "needs the setting ONCE"),
        ("once", {"ONCE": {"backend": "celery_once.backends.Memcached"}}, "cannot load ONCE"),
        ("once", {"ONCE": once_setting("sentinel://:secret@host")}, "must start with redis://"),
        ("once", {"ONCE": {"backend": "celery_once.backends.Redis"}}, "must start with redis://"),
        ("singleton", {}, "Set singleton_backend_url"),
    ],
)
def test_what_cannot_be_honoured_raises(library, conf, message):
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.update(conf)

    with pytest.raises(ConfigurationError, match=message) as caught:
        make(app, "new", library).delay(1)
    assert "secret" not in str(caught.value)


@both_sides
def test_the_file_backend_needs_no_redis(tmp_path, side, caplog):
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.ONCE = {
        "backend": "celery_once.backends.File",
        "settings": {"location": str(tmp_path)},
    }
    task = make(app, side, "once")
    as_in_a_worker = build_tracer(task.name, task, app=app)

    for x in (1, 2):
        task_id = task.delay(x).id
        assert len(list(tmp_path.iterdir())) == 1
        assert as_in_a_worker(task_id, [x], {}, {"id": task_id}).retval == x

    assert list(tmp_path.iterdir()) == []
    assert caplog.text.count("its keys get no lease") == (side == "new")


@both_libraries
def test_the_test_helpers_need_no_server(library):
    app, ran = Celery(broker="memory://", set_as_current=False), []
    app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {}}
    options = {"once": {"graceful": True}} if library == "once" else {}

    def body(x):
        ran.append(x)

    task = make(app, "new", library, body, **options)

    with SingletonLocks() as locks:
        locks.queue_calls(app)
        for _ in range(2):
            task.delay(1), task.delay(1)
            locks.advance()
        task.delay(2)
    with SingletonLocks() as locks:
        locks.queue_calls(app)
        task.delay(2)
        locks.advance()

    assert ran == [1, 1, 2]


def test_the_exceptions_are_the_real_packages_own_or_else_alike():
    program = """
import pickle, sys
sys.modules.update(celery_once=None, celery_singleton=None)
from celery_singleton_lock.drop_in.celery_once import AlreadyQueued
from celery_singleton_lock.drop_in.celery_singleton import DuplicateTaskError
for error in AlreadyQueued(5), DuplicateTaskError("text", task_id="id"):
    error = pickle.loads(pickle.dumps(error))
    print(error, sorted(vars(error).items()))
"""
    once, singleton = (module_of("old", f"celery_{library}") for library in LIBRARIES)
    errors = once.AlreadyQueued(5), singleton.DuplicateTaskError("text", task_id="id")

    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)

    assert printed.splitlines() == [f"{each} {sorted(vars(each).items())}" for each in errors]
    assert module_of("new", "celery_once").AlreadyQueued is once.AlreadyQueued
    assert module_of("new", "celery_singleton").DuplicateTaskError is singleton.DuplicateTaskError


def test_the_example_on_the_moving_page_passes(tmp_path):
    save_files(ROOT / "docs" / "moving.md", tmp_path)
    command = ["-m", "pytest", "-q", "-p", "celery_singleton_lock.testing"]
    env = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    done = python(*command, cwd=tmp_path, env=env)

    assert "1 passed" in done.stdout, done.stdout

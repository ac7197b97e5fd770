"""A task with ``base=SingletonTask`` keeps the app's own task class."""

import pytest
from celery import Celery, Task, shared_task, uuid

from celery_singleton_lock import ConfigurationError, SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.leaks import library_keys


class Mine(SingletonTask):
    pass


def with_decorator(app, body, base=SingletonTask, **options):
    return app.task(base=base, name="job", shared=False, lazy=False, **options)(body)


def with_subclass(app, body):
    return with_decorator(app, body, Mine)


def with_shared_task(app, body):
    name = uuid()  # The apps of earlier tests get the task too.
    shared_task(base=SingletonTask, name=name)(body)
    return app.tasks[name]


ways = pytest.mark.parametrize("define", [with_decorator, with_subclass, with_shared_task])


@pytest.fixture
def app_with(redis_server):
    def make(task_cls=None):
        return Celery(task_cls=task_cls, broker="memory://", singleton_lock_url=redis_server.url)

    return make


def nothing():
    pass


@ways
@pytest.mark.parametrize("recipe", ["task_cls", "app.Task"])
def test_a_body_runs_in_flasks_context_which_is_entered_under_the_lock(
    app_with, redis_server, define, recipe
):
    flask = pytest.importorskip("flask")
    site, locked = flask.Flask("shop"), []
    plain = app_with()

    class FlaskTask(Task if recipe == "task_cls" else plain.Task):
        def __call__(self, *args, **kwargs):
            locked.append(bool(library_keys(redis_server.client)))
            with site.app_context():
                return self.run(*args, **kwargs)

    plain.Task = FlaskTask
    app = app_with(FlaskTask) if recipe == "task_cls" else plain

    def who():
        return flask.current_app.name

    assert define(app, who)() == "shop"
    assert locked == [True]


@ways
@pytest.mark.core
@pytest.mark.leaves_keys
def test_the_apps_apply_async_runs_before_the_merge(app_with, define):
    users = ["ann", "bob", "ann"]

    class ForUser(Task):
        def apply_async(self, args=None, kwargs=None, **options):
            return super().apply_async(args, {"user": users.pop()}, **options)

    def report(user=None):
        pass

    task = define(app_with(ForUser), report)

    assert [task.delay().joined for _ in range(3)] == [False, False, True]


@ways
@pytest.mark.core
def test_the_apps_class_is_initialised_and_its_autoretry_applies(app_with, define):
    class Patient(Task):
        autoretry_for = (OSError,)

        def __init__(self):
            self.errors = [OSError()]

    def flaky():
        if task.errors:
            raise task.errors.pop()
        return "done"

    task = define(app_with(Patient), flaky)

    assert task.apply().get() == "done"


@pytest.mark.core
@pytest.mark.parametrize("parent", [Task, SingletonTask])
def test_an_option_comes_from_the_task_then_its_base_then_the_apps_class(app_with, parent):
    class AppTask(parent):
        max_retries = rate_limit = time_limit = 1
        track_started = True

    class Base(SingletonTask):
        max_retries = rate_limit = 2

    app = app_with(AppTask)
    app.conf.update(task_default_rate_limit=4, task_serializer="pickle")
    task = with_decorator(app, nothing, Base, max_retries=3)

    assert (task.max_retries, task.rate_limit, task.time_limit) == (3, 2, 1)
    assert task.serializer == "pickle"
    assert task.singleton_tracks_started


@ways
@pytest.mark.leaves_keys
def test_naming_the_base_opts_in_where_the_apps_class_opts_out(app_with, define):
    class OptedOut(SingletonTask):
        on_duplicate = "allow"
        unique_on = ()

    def job(number):
        pass

    app = app_with(OptedOut)
    task, plain = define(app, job), app.task(nothing, shared=False)

    assert isinstance(task, OptedOut)
    assert [task.delay(number).joined for number in (1, 2, 1)] == [False, False, True]
    assert [plain.delay().joined, plain.delay().joined] == [False, False]


@pytest.mark.parametrize("first", [True, False])
def test_a_class_that_the_base_already_has_is_called_once(app_with, first):
    calls = []

    class Counted(Task):
        def __call__(self):
            calls.append("counted")
            return super().__call__()

    class AppTask(Counted):
        def __call__(self):
            calls.append("app")
            return super().__call__()

    base = type("Base", (Counted, SingletonTask) if first else (SingletonTask, Counted), {})
    with_decorator(app_with(AppTask), nothing, base)()

    assert calls == ["app", "counted"]


def test_a_wrong_option_is_refused_though_the_apps_class_does_not_call_super(app_with):
    class AppTask(Task):
        def __init__(self):
            pass

    with pytest.raises(ConfigurationError, match="on_duplicate"):
        with_decorator(app_with(AppTask), nothing, on_duplicate="jion")


def test_classes_in_contrary_orders_are_refused(app_with):
    class Extra(Task):
        pass

    app = app_with(type("AppTask", (Extra, SingletonTask), {}))

    with pytest.raises(ConfigurationError, match="same order"):
        with_decorator(app, nothing, type("Base", (SingletonTask, Extra), {}))


@pytest.mark.core
def test_each_app_gives_only_its_own_class(app_with):
    shared_task(base=Mine, name="job")(nothing)
    north, south = type("North", (Task,), {}), type("South", (Task,), {})

    for own, other in [(north, south), (south, north)]:
        task = app_with(own).tasks["job"]
        assert isinstance(task, own)
        assert not isinstance(task, other)
    assert Mine.__bases__ == (SingletonTask,)


def test_a_tenant_apps_signal_receivers_find_their_methods(app_with):
    tenants = pytest.importorskip("tenant_schemas_celery.task")

    task = with_decorator(app_with(tenants.TenantTask), nothing)

    assert task.get_tenant_databases() == ("default",)


class Wrapping(Task):
    def __call__(self, *args, **kwargs):
        return ["wrapped", self.run(*args, **kwargs)]


@shared_task(base=SingletonTask)
def gated():
    journal.work(gate="go")
    return 7


@pytest.mark.core
@pytest.mark.settings(task_cls=f"{__name__}:Wrapping", singleton_lock_ttl=600)
def test_a_worker_runs_the_apps_class_once_for_merged_calls(celery_setup):
    results = [gated.delay(), gated.delay()]
    journal.open("go")

    assert [result.get(TIMEOUT) for result in results] == [["wrapped", 7]] * 2
    assert len(journal.runs()) == 1

"""An option that nothing would read is refused or reported, wherever it is put. What a task or
another library has for its own purposes is left alone."""

import pytest
from celery import Task, chain, shared_task

from celery_singleton_lock import ConfigurationError, SingletonTask
from celery_singleton_lock.config import review
from celery_singleton_lock.ops import doctor
from tests.support.apps import make_app


@pytest.fixture
def offline():
    return make_app({"broker_url": "memory://", "task_always_eager": True})


def body(account=7):
    return account


def define(app, function=body, base=SingletonTask, name="misplaced", **options):
    return app.task(function, base=base, name=name, lazy=False, shared=False, **options)


def base_with(*parents, **attributes):
    return type("Base", parents or (SingletonTask,), attributes)


def get_key(self, args=None, kwargs=None):
    return super(type(self), self).get_key(args, kwargs)


def in_decorator(app, options):
    return define(app, **options)


def in_annotations(app, options):
    app.conf.task_annotations = {"misplaced": options}
    return define(app)


def in_base(app, options):
    return define(app, base=base_with(**options))


def in_mixin(app, options):
    return define(app, base=base_with(base_with(object, **options), SingletonTask))


def in_class(app, options):
    return app.register_task(base_with(name="misplaced", run=staticmethod(body), **options)())


ON_THE_TASK = [in_decorator, in_annotations]
EVERYWHERE = [*ON_THE_TASK, in_base, in_mixin, in_class]


@pytest.mark.parametrize("place", EVERYWHERE)
@pytest.mark.parametrize(
    ("name", "value", "mend"),
    [
        ("once", {"keys": ["account"]}, "unique_on"),
        ("raise_on_duplicate", True, 'on_duplicate="raise"'),
        ("get_key", get_key, "unique_on"),
    ],
)
def test_another_librarys_option_is_refused_wherever_it_is(offline, place, name, value, mend):
    with pytest.raises(
        ConfigurationError, match=f"misplaced: there is no option '{name}'.*use {mend}"
    ):
        place(offline, {name: value})


GUESSES = {
    "limit": "Lock",
    "concurrency": "Lock",
    "ttl": "lock_ttl",
    "ON_DUPLICATE": "on_duplicate",
    "onDuplicate": "on_duplicate",
    "min_intervall": "min_interval",
    "ping_interval": "min_interval",
    "max_holds": "max_hold",
    "debounced": "debounce",
    "no_duplicates": "on_duplicate",
}


def warnings_about(task):
    found = review.ignored_input(task.app)
    return [f"{each.found}. {each.advice}" for each in found if each.found.startswith(task.name)]


@pytest.mark.parametrize("place", ON_THE_TASK)
@pytest.mark.parametrize("name", GUESSES)
def test_a_guess_or_a_near_miss_is_refused_on_the_task(offline, place, name):
    with pytest.raises(ConfigurationError, match=f"'{name}'.*{GUESSES[name]}.*extra_options"):
        place(offline, {name: 3})


@pytest.mark.parametrize("place", [in_base, in_mixin, in_class])
@pytest.mark.parametrize("name", GUESSES)
def test_a_guess_or_a_near_miss_on_a_class_only_warns(offline, place, name):
    task = place(offline, {name: 3})

    assert task.delay().get() == 7
    (warning,) = warnings_about(task)
    assert name in warning
    assert GUESSES[name] in warning


def test_each_place_takes_a_real_option(offline):
    for place in EVERYWHERE:
        task = place(make_app({"broker_url": "memory://"}), {"on_duplicate": "raise"})
        assert task.singleton_options.policy.name == "raise", place


@pytest.mark.parametrize("options", [{"on_duplicate": "raise"}, {"unique_on": []}], ids=str)
def test_an_option_that_the_order_of_the_bases_hides_is_refused(offline, options):
    base = base_with(SingletonTask, base_with(object, **options))

    with pytest.raises(ConfigurationError, match=f"sets {min(options)}.*put SingletonTask last"):
        define(offline, base=base)


@pytest.mark.parametrize("place", [in_decorator, in_base, in_mixin, in_class])
def test_a_declared_name_gives_neither_an_error_nor_a_warning(offline, place):
    own = {"limit": 3, "ping_interval": 20}

    task = place(offline, own | {"singleton_extra_options": list(own)})

    assert (task.limit, task.ping_interval, warnings_about(task)) == (3, 20, [])


@pytest.mark.parametrize(
    "options",
    [
        {"base": base_with(limit=None)},
        {"base": base_with(singleton_extra_options=["limit"])},
        {"singleton_extra_options": "limit"},
    ],
)
def test_the_decorator_may_set_what_a_base_defines_or_declares(offline, options):
    assert define(offline, limit=3, **options).limit == 3


def test_what_the_body_reads_does_not_change_the_rule(offline):
    def pages(self):
        return self.limit

    with pytest.raises(ConfigurationError, match="no option 'limit'"):
        define(offline, pages, bind=True, limit=3)


class OtherLibrary(Task):
    singleton_extra_options = ("once", "get_key")
    once = {"graceful": False}  # noqa: RUF012

    def apply_async(self, args=None, kwargs=None, **options):
        self.seen = options.get("once", self.once), self.get_key(args, kwargs)
        return super().apply_async(args, kwargs, **options)

    def get_key(self, args=None, kwargs=None):
        return "key"


@pytest.mark.parametrize(
    "base",
    [
        base_with(get_key=lambda self, name: name, once=True, lock=object(), max_interval=5),
        base_with(raise_on_duplicate=False, lock_expiry=60, limit=3),
        base_with(raise_on_duplicate=True, on_duplicate="raise"),
        base_with(ON_DUPLICATE="raise", on_duplicate="raise"),
        base_with(OtherLibrary, SingletonTask),
    ],
)
def test_a_base_keeps_what_it_has_for_other_purposes(offline, base):
    assert define(offline, base=base).delay().get() == 7


def test_a_class_can_declare_the_options_that_it_honours(offline):
    parent = base_with(singleton_extra_options=("once", "get_key"))
    base = base_with(parent, singleton_extra_options=("raise_on_duplicate",), get_key=get_key)

    task = define(offline, base=base, once={"keys": []}, raise_on_duplicate=True)

    assert task.apply_async(once={"graceful": True}).get() == 7


@pytest.mark.parametrize(
    ("options", "mend"),
    [
        ({"locks": ["a"]}, "give the task locks"),
        ({"debounce": 5}, "use countdown"),
        ({"min_interval": 5}, "give the task min_interval"),
        ({"unique_on": []}, "give the task unique_on"),
        ({"once": {"graceful": True}}, "on_duplicate"),
        ({"ON_DUPLICATE": "wait"}, "use on_duplicate"),
    ],
    ids=str,
)
def test_a_call_with_an_option_of_the_task_is_refused(app, redis_server, options, mend):
    task = define(app)

    for send in (lambda: task.apply_async(**options), task.s().set(**options).delay):
        with pytest.raises(ConfigurationError, match=f"no option '{min(options)}': .*{mend}"):
            send()
    assert redis_server.client.llen("celery") == 0


def test_a_call_keeps_the_options_that_are_for_others(offline):
    task = define(offline, base=base_with(SingletonTask, OtherLibrary))

    task.apply_async(
        once={"graceful": True}, tenant="north", limit=3, locks=1, stamped_headers=["locks"]
    )

    assert task.seen == ({"graceful": True}, "key")


@shared_task(base=SingletonTask)
def step(value):
    return value + 1


def test_a_later_step_with_such_an_option_still_runs_and_is_reported(celery_setup, celery_worker):
    assert chain(step.s(1), step.s().set(debounce=5)).delay().get(30) == 3

    assert "a call has no option 'debounce'" in celery_worker.logs()


def test_the_doctor_names_what_is_too_unsure_to_refuse(app, monkeypatch):
    def own_locks(self):
        return self.locks

    def warnings():
        findings = (each for each in doctor.examine(app) if each.check != "latency")
        return {each.found for each in findings if each.level != "ok"}

    declared = {"singleton_extra_options": ["locks"]}
    of_other_modules = warnings()  # Their shared tasks are in every app.
    define(app, base=base_with(LOCK_TTL=60, lock_ttl=60), name="fine")
    define(app, own_locks, base=Task, name="plain and fine", bind=True, locks=1, **declared)
    assert warnings() == of_other_modules

    define(app, base=base_with(limit=3), name="task a")
    define(app, base=base_with(Task, on_duplicate="raise"), name="task b")
    define(app, name="task c", on_duplicate="allow", min_interval=60)
    app.conf.update(
        SINGLETON_LOCK_TTL=5,
        task_debounce=5,
        singleton_raise_on_duplicate=True,
        singleton_lock_headers=["tenant org"],
        task_annotations=[{"shop.*": {"min_interval": 5}}],
        task_routes={"a": {"queue": "q", "on_duplicate": "wait"}},
        beat_schedule={"tick": {"task": "task a", "schedule": 5, "options": {"min_interval": 5}}},
    )
    monkeypatch.setenv("CELERY_SINGLETON_LOCK_PREFIX", "shop")

    assert warnings() - of_other_modules == {
        "task a has limit, which is no option",
        "task b sets on_duplicate, but nothing locks it",
        "beat cannot send 'tick'",
        'task c sets min_interval, which does nothing under "allow" without locks',
        "singleton_lock_headers has 'tenant org', which is read as one header's name",
        "task_annotations sets min_interval for shop.*, and takes no pattern",
        "task_routes sets on_duplicate for a, which a route cannot do",
        "the environment variable CELERY_SINGLETON_LOCK_PREFIX is not read",
        "the setting SINGLETON_LOCK_TTL is not read",
        "the setting singleton_raise_on_duplicate is not read",
        "the setting task_debounce is not read",
    }

"""Whatever plain Celery sends and runs, a singleton does too, however its arguments change."""

import sys

import pytest
from celery import shared_task

from celery_singleton_lock import ConfigurationError, IdentityError, SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.decorators import (
    takes_tenant,
    timed,
    with_db,
    with_db_declared,
    with_db_keyword,
    with_db_prepended,
    with_db_second,
    with_db_unseen,
)

pytestmark = [pytest.mark.core, pytest.mark.settings(singleton_lock_ttl=30)]


class Traced(SingletonTask):
    typing = False

    def apply_async(self, args=None, kwargs=None, **options):
        return super().apply_async(args, {"origin": "web", **(kwargs or {})}, **options)

    def __call__(self, *args, origin, **kwargs):
        return super().__call__(*args, **kwargs)


def body(account):
    journal.work(gate="go")
    return account


@shared_task(base=SingletonTask, name="supplied")
@with_db
def supplied(db, account, full=False):
    return body(account)


@shared_task(base=SingletonTask, name="by keyword", unique_on=["account"], locks=["a:{account}"])
@with_db_keyword
def by_keyword(account, db):
    return body(account)


@shared_task(base=Traced, name="added")
def added(account):
    return body(account)


@shared_task(base=Traced, name="added, with a lock", unique_on=["account"], locks=["a:{account}"])
def added_with_lock(account):
    return body(account)


@shared_task(base=SingletonTask, typing=False)
def unchecked(account):
    return account


@pytest.mark.parametrize("name", ["supplied", "by keyword", "added", "added, with a lock"])
def test_a_call_that_a_layer_completes_runs_once_and_apart_from_others(celery_setup, name):
    task = celery_setup.app.tasks[name]
    first, other = task.delay(7), task.delay(8)
    journal.wait_started(count=2)
    again = task.delay(7)  # joins only if the worker found the same identity
    journal.open("go")

    assert again.id == first.id
    assert [result.get(TIMEOUT) for result in (first, other, again)] == [7, 8, 7]
    assert len(journal.runs()) == 2


def test_without_typing_a_wrong_call_is_sent_and_the_worker_fails_it(celery_setup):
    result = unchecked.delay(1, 2)

    with pytest.raises(TypeError, match="takes 1 positional argument"):
        result.get(TIMEOUT)


def sync(db, account, days=1, pages=2, *, region="eu"):
    pass


def db_second(account, db, full=False):
    pass


def bound(self, db, account, full=False):
    pass


def required(db, account, region):
    pass


def optional(a=0, b=0):
    pass


def nothing():
    pass


def define(app, function, **options):
    return app.task(function, base=SingletonTask, lazy=False, shared=False, **options)


def call(*args, **kwargs):
    return args, kwargs


ACCOUNT = {"unique_on": ["account"]}


@pytest.mark.leaves_keys
@pytest.mark.parametrize(
    ("function", "options", "first", "second", "same"),
    [
        (with_db(sync), {}, call({1: (2,)}), call({"1": [2]}), True),
        (with_db(sync), {}, call(7, days=3), call(7, days=4), False),
        (with_db(sync), {}, call(7, 5), call(7, 5, 1), False),  # 1 is pages, not the default days
        (takes_tenant(optional), {}, call("t", 1), call("t", b=1), False),
        (takes_tenant(nothing), {"bind": True}, call(), call(), True),
        (with_db(sync), ACCOUNT, call(account=7), call(account=7, days=3), True),
        (with_db(sync), ACCOUNT, call(account=7), call(account=8), False),
        (with_db(sync), {"unique_on": ["pages"]}, call(7, 5), call(8), True),
        (with_db_unseen(sync), {"unique_on": ["region"]}, call(7), call(8, region="eu"), True),
        (with_db_declared(sync), ACCOUNT, call(7, True), call(8, True), False),
        (with_db_declared(sync), ACCOUNT, call(7, True), call(account=7), True),
        (with_db_second(db_second), ACCOUNT, call(7, True), call(7), True),
        (timed(sync), ACCOUNT, call("a", 7), call("b", account=7), True),
        (timed(sync), {"unique_on": lambda **kw: kw["x"]}, call(1, 2, x=3), call(1, 2, x=4), False),
    ],
)
def test_which_calls_through_a_wrapper_are_one_job(app, function, options, first, second, same):
    task = define(app, function, **options)

    assert (task.apply_async(*first).id == task.apply_async(*second).id) is same


@pytest.mark.parametrize(
    ("function", "options", "args"),
    [
        (with_db(sync), ACCOUNT, (7,)),
        (with_db(sync), ACCOUNT, (7, True)),
        (with_db(sync), {"unique_on": ["days"]}, (7, 5)),
        (with_db(sync), {"unique_on": lambda account: account}, (7, True)),
        (with_db(sync), {"unique_on": lambda **arguments: arguments}, (7, True)),
        (with_db(sync), {"locks": ["a:{account}"]}, (7, True)),
        (timed(with_db(sync)), ACCOUNT | {"autoretry_for": [OSError]}, (7, True)),
        (with_db_second(bound), ACCOUNT | {"bind": True}, (7, True)),
        (takes_tenant(optional), {"unique_on": ["a"]}, ("t", 1)),
        (with_db_prepended(sync), ACCOUNT, (7, True)),
        (with_db_unseen(required), ACCOUNT, (7, "eu")),
    ],
)
def test_a_parameter_that_cannot_be_found_is_an_error_that_says_how_to_mend_it(
    app, redis_server, function, options, args
):
    task = define(app, function, **options)

    with pytest.raises(IdentityError, match=r"cannot be found.*by keyword.*__signature__"):
        task.delay(*args)
    assert redis_server.client.llen("celery") == 0


def test_a_parameter_that_a_bare_wrapper_hides_is_an_error_that_says_how_to_mend_it(app):
    def wrapper(*args, **kwargs):
        pass

    with pytest.raises(ConfigurationError, match=r"functools\.wraps"):
        define(app, wrapper, **ACCOUNT)


@pytest.mark.leaves_keys
def test_a_call_that_celery_refuses_does_not_join_instead(app):
    task = define(app, sync, **ACCOUNT)
    task.delay("connection", 7)

    with pytest.raises(TypeError, match="dyas"):
        task.delay("connection", 7, dyas=3)


def test_a_wrapper_changes_no_identity_that_was_unambiguous(app):
    plain, wrapped = define(app, sync, name="plain"), define(app, with_db(sync), name="wrapped")

    assert wrapped.singleton_options.job((7, 5), {}) == plain.singleton_options.job((7, 5), {})


@pytest.mark.leaves_keys
@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_may_name_what_only_a_type_checker_imports(app):
    def key(account: Account) -> Key:  # noqa: F821
        return account

    def annotated(account: Account, full: models.Flag = False) -> Report:  # noqa: F821
        return account

    try:
        app.task(annotated, name="plain", lazy=False, shared=False)
    except NameError:
        pytest.skip("this Celery evaluates them itself")
    task = define(app, timed(annotated), unique_on=key)

    assert task.delay(7).id == task.delay(7, True).id
    assert task(8) == 8

"""How a lock is declared and its template filled, and the errors for getting either wrong."""

import enum
import uuid
from datetime import date

import pytest
from celery import shared_task

from celery_singleton_lock import (
    ConfigurationError,
    IdentityError,
    Lock,
    SingletonTask,
    hold,
    signals,
)
from tests.support import TIMEOUT, journal


class Plan(str, enum.Enum):
    FREE = "free"


@shared_task(base=SingletonTask, on_duplicate="allow", locks=["account:{order[account]}"])
def ship(order):
    journal.work()


def define(app, *locks):
    @app.task(base=SingletonTask, on_duplicate="allow", locks=locks, lazy=False, shared=False)
    def sync(account, region="eu"):
        pass

    return sync


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("account:{acount}", ["acount", "account, region"]),
        ("account:{user.id}", ["'user'"]),
        ("account:{}", ["account:{}"]),
        ("account:{0}", ["account:{0}"]),
        ("account:{account", ["not a template"]),
        ("account:{account!r}", ["!r"]),
        ("account:{account:{width}}", ["width"]),
        ("", ["1 to 1024"]),
        pytest.param("x" * 1025, ["1 to 1024"], id="too long"),
    ],
    ids=str,
)
def test_a_wrong_template_fails_when_the_task_is_defined(app, template, words):
    with pytest.raises(ConfigurationError) as caught:
        define(app, template)

    assert [word for word in ["sync", *words] if word not in str(caught.value)] == []


@pytest.mark.parametrize("limit", [0, -1, 2.5, True, "many", float("inf")])
def test_a_limit_is_a_whole_number_from_one(limit):
    with pytest.raises(ConfigurationError, match="limit"):
        Lock("api", limit=limit)


def test_shared_is_checked_beside_a_limit():
    with pytest.raises(ConfigurationError, match="shared must be true or false"):
        Lock("api", limit=3, shared="maybe")


def test_a_limit_can_come_from_the_environment():
    assert Lock("api", limit="3") == Lock("api", limit=3)


@pytest.mark.parametrize(
    ("locks", "options"),
    [
        ([], {}),
        ([7], {}),
        ([f"lock {n}" for n in range(101)], {}),
        (["a"], {"wait": -1}),
        (["a"], {"ttl": 0}),
    ],
    ids=["no lock", "not a name", "too many", "wait", "ttl"],
)
def test_a_wrong_hold_fails_before_it_is_entered(locks, options):
    with pytest.raises(ConfigurationError):
        hold(*locks, **options)


def test_a_hundred_locks_are_taken_together_and_a_holds_names_are_literal(app):
    with hold(*(f"{{lock}} é\n{n}" for n in range(100))) as lease:
        assert lease.held


@pytest.mark.parametrize(
    ("template", "account", "name"),
    [
        ("{region}:{account}", 7, "eu:7"),
        ("a:{account:04d}", 7, "a:0007"),
        ("a:{account[id]}", {"id": 7}, "a:7"),
        ("a:{account[0]}", (7, 8), "a:7"),
        ("a:{account}", None, "a:None"),
        ("a:{account}", Plan.FREE, "a:free"),
        ("a:{account}", uuid.UUID(int=7), f"a:{uuid.UUID(int=7)}"),
        ("a:{account:%Y}", date(2030, 1, 2), "a:2030"),
        ("{{a}}:{account}", "{region}", "{a}:{region}"),
    ],
    ids=str,
)
def test_a_template_is_filled_from_the_arguments(app, template, account, name):
    task, taken = define(app, template), []

    def note(locks, **_):
        taken.extend(locks)

    signals.lock_acquired.connect(note)
    try:
        task(account)
    finally:
        signals.lock_acquired.disconnect(note)
    assert taken == [name]


@pytest.mark.worker(count=0)
@pytest.mark.parametrize(
    "order",
    [{"hunter2": 1}, {"account": ["hunter2"]}, "hunter2", {"account": "hunter2" * 200}],
    ids=["missing", "a list", "not a dict", "too long"],
)
def test_a_call_that_cannot_fill_its_lock_raises_and_sends_nothing(celery_setup, order):
    with pytest.raises(IdentityError, match=r"account:\{order\[account\]\}") as caught:
        ship.delay(order)

    assert "hunter2" not in str(caught.value)
    assert celery_setup.queued() == []


def test_a_message_that_cannot_fill_its_lock_fails_without_running(celery_setup):
    with pytest.raises(IdentityError, match="cannot fill"):
        celery_setup.app.send_task(ship.name, ({},)).get(TIMEOUT)

    assert journal.runs() == []
    ship.delay({"account": 7}).get(TIMEOUT)

"""Settings as people really type them work, or say what to change."""

import pytest
from celery import shared_task

from celery_singleton_lock import ConfigurationError, IdentityError, SingletonTask, hold
from celery_singleton_lock.ops import commands, doctor


@shared_task(base=SingletonTask, name="typed.export", unique_on=lambda order: order.id)
def export(order):
    pass


def test_client_options_can_be_strings(app):
    app.conf.singleton_lock_options = {"socket_timeout": "2", "socket_keepalive": "true"}

    with hold("a", app=app) as lease:
        assert lease.held


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"singleton_lock_options": {"socket_timeout": "soon"}}, "socket_timeout in singleton_"),
        ({"singleton_lock_tll": 5}, "no setting singleton_lock_tll.*singleton_lock_ttl"),
    ],
)
def test_a_wrong_setting_is_named(app, settings, words):
    app.conf.update(settings)

    with pytest.raises(ConfigurationError, match=words), hold("a", app=app):
        pass


def test_a_wait_without_its_keyword_is_explained():
    with pytest.raises(ConfigurationError, match="wait=10"):
        hold("a", 10)


@pytest.mark.parametrize("names", [(), ([],), ((),), (set(),)], ids=str)
def test_a_hold_of_no_lock_is_explained(names):
    with pytest.raises(ConfigurationError, match=r"name .*hold\("):
        hold(*names)


def test_a_unique_on_function_that_expects_a_model_is_explained(app):
    with pytest.raises(IdentityError, match=r"typed\.export.*is a dict"):
        export.delay({"id": 7})


def test_listing_a_misspelt_task_is_no_all_clear(app):
    with pytest.raises(ConfigurationError, match=r"did you mean typed\.export"):
        commands.list_all(app, "typed.exprt")


def test_the_doctor_reads_a_time_limit_that_is_a_string_and_sees_a_missing_base(app):
    @app.task(base=SingletonTask, name="typed.slow", time_limit="7200", shared=False)
    def slow():
        pass

    @app.task(name="typed.plain", locks=["a"], shared=False)
    def plain():
        pass

    found = {(each.check, each.found.split()[0]) for each in doctor.examine(app)}
    assert {("visibility", "typed.slow"), ("base", "typed.plain")} <= found

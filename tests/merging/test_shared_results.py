"""Several callers can hold one id, and none spoils the result for the others."""

import gc

import pytest
from celery import shared_task, states, uuid
from celery.exceptions import TimeoutError as ResultTimeout
from celery.result import GroupResult, ResultSet

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT, journal
from tests.support.apps import make_app
from tests.support.deliveries import stored_state, wait_until_settled

pytestmark = [pytest.mark.settings(singleton_lock_ttl=600), pytest.mark.worker(concurrency=2)]


@shared_task(base=SingletonTask)
def job(value):
    journal.work(gate="go")
    return value


@pytest.mark.core
def test_forget_leaves_a_result_that_another_call_shares(celery_setup, redis_server):
    first, joined = job.delay(7), job.delay(7)
    journal.open("go")
    wait_until_settled(redis_server)

    joined.forget()
    assert stored_state(first) == states.SUCCESS

    first.forget()
    assert joined.get(TIMEOUT) == 7


def test_forget_leaves_a_result_that_a_follower_has_yet_to_read(celery_setup):
    first, follower = job.delay(7), job.apply_async([7], task_id=uuid(), queue="spare")
    journal.open("go")
    first.get(TIMEOUT)

    first.forget()
    celery_setup.app.control.add_consumer("spare")

    assert follower.get(TIMEOUT) == 7
    assert len(journal.runs()) == 1


def test_forget_deletes_a_result_that_nobody_shares(celery_setup, redis_server):
    alone = job.delay(7)
    journal.open("go")
    wait_until_settled(redis_server)

    alone.forget()

    assert stored_state(alone) == states.PENDING


def test_forget_deletes_a_followers_own_copy_of_the_result(celery_setup, redis_server):
    first = job.delay(7)
    journal.wait_started()
    follower = job.apply_async([7], task_id=uuid())
    journal.open("go")
    wait_until_settled(redis_server)

    follower.forget()

    assert stored_state(follower) == states.PENDING
    assert first.get(TIMEOUT) == 7


@pytest.mark.core
def test_a_result_set_gives_a_value_for_each_result_that_shares_an_id(celery_setup):
    # A set asks only its first result how to join, so each kind of result has a turn at that.
    own, joined, other = job.delay(1), job.delay(1), job.delay(2)
    journal.open("go")

    assert ResultSet([own, joined, other]).get(TIMEOUT) == [1, 1, 2]
    assert ResultSet([joined, other, own]).get(TIMEOUT) == [1, 2, 1]


@pytest.fixture(params=["as returned", "restored"])
def shared(request, app):
    """An ordinary result, then two that share an id. No worker runs: tests store the values."""
    results = [app.send_task("plain"), job.delay(1), job.delay(1)]
    if request.param == "as returned":
        yield ResultSet(results)
        return
    GroupResult("group", results).save()
    with make_app({"result_backend": app.conf.result_backend}) as reader:
        yield GroupResult.restore("group", app=reader)
        reader.test_is_over = True


def finishing(results, value="y", state=states.SUCCESS):
    """Options for a wait, during which the jobs end."""

    def finish():
        results.backend.store_result(results[0].id, "x", states.SUCCESS)
        results.backend.store_result(results[1].id, value, state)

    return {"timeout": 5, "on_interval": finish}


@pytest.mark.core
@pytest.mark.leaves_keys
class TestASetWithASharedId:
    @pytest.mark.parametrize("method", ["get", "join_native"])
    def test_gives_every_value(self, shared, method):
        assert getattr(shared, method)(**finishing(shared)) == ["x", "y", "y"]
        assert getattr(shared, method)(TIMEOUT) == ["x", "y", "y"]
        assert shared.join(TIMEOUT) == ["x", "y", "y"]

    def test_calls_back_for_every_result(self, shared):
        heard = []

        shared.get(callback=lambda *pair: heard.append(pair), **finishing(shared))

        assert sorted(heard) == sorted(zip([each.id for each in shared], "xyy", strict=True))

    def test_gives_every_error(self, shared):
        options = finishing(shared, KeyError("y"), states.FAILURE)

        assert list(map(type, shared.get(propagate=False, **options))) == [str, KeyError, KeyError]
        with pytest.raises(KeyError):
            shared.get(TIMEOUT)

    def test_gives_every_value_inside_another_group(self, shared):
        outer = ResultSet([GroupResult("inner", shared.results)])

        assert outer.get(**finishing(shared)) == [["x", "y", "y"]]

    @pytest.mark.parametrize("nested", [False, True])
    @pytest.mark.parametrize("on_message", [None, id])
    def test_raises_at_the_first_failure(self, shared, nested, on_message):
        results = ResultSet([GroupResult("inner", shared.results)]) if nested else shared

        def fail():
            shared.backend.store_result(shared[1].id, KeyError("y"), states.FAILURE)

        with pytest.raises(KeyError):
            results.get(5, on_interval=fail, on_message=on_message)

    def test_calls_back_as_the_results_end(self, shared):
        heard = []
        shared.backend.store_result(shared[1].id, "y", states.SUCCESS)

        shared.get(callback=lambda _, value: heard.append(value), **finishing(shared))

        assert heard == ["y", "y", "x"]

    def test_times_out(self, shared):
        with pytest.raises(ResultTimeout):
            shared.get(0.05)


@pytest.mark.leaves_keys
def test_a_set_that_starts_with_a_singletons_result_reports_messages(app):
    results, heard = ResultSet([job.delay(0), job.delay(1), job.delay(1)]), []

    assert results.get(on_message=heard.append, **finishing(results)) == ["x", "y", "y"]
    assert {meta["result"] for meta in heard} == {"x", "y"}


@pytest.mark.core
@pytest.mark.leaves_keys
def test_a_set_reports_each_progress_message_once(app):
    results, heard = ResultSet([job.delay(0), job.delay(1)]), []
    steps = [[("PROGRESS", 1), ("PROGRESS", 2)], [(states.SUCCESS, 3)]]

    def go_on():
        if len(steps) == 1 and not any(meta["result"] == 2 for meta in heard):
            return  # Progress that is still unread when its task ends is not reported.
        for state, value in steps.pop(0) if steps else ():
            app.backend.store_result(results[0].id, value, state)
        if not steps:
            app.backend.store_result(results[1].id, 4, states.SUCCESS)

    assert results.get(TIMEOUT, on_message=heard.append, on_interval=go_on) == [3, 4]
    assert sorted(meta["result"] for meta in heard if meta["result"]) == [1, 2, 3, 4]


@pytest.mark.core
@pytest.mark.leaves_keys
def test_a_set_gives_a_joined_value_while_the_first_callers_result_is_in_another(app):
    first = ResultSet([job.delay(1)])
    results = ResultSet([app.send_task("plain"), job.delay(1)])

    assert results.get(**finishing(results)) == ["x", "y"]
    assert first.get(TIMEOUT) == ["y"]


@pytest.mark.core
@pytest.mark.leaves_keys
def test_a_dropped_joined_result_leaves_a_first_caller_that_already_waits(app):
    first = job.delay(7)

    def join_then_finish():
        assert job.delay(7).joined
        app.backend.store_result(first.id, 7, states.SUCCESS)

    assert first.get(5, on_interval=join_then_finish) == 7


def test_a_joined_result_that_times_out_or_is_dropped_leaves_the_first_callers_alone(celery_setup):
    first, joined = job.delay(7), job.delay(7)

    with pytest.raises(ResultTimeout):
        joined.get(0.05)
    del joined
    gc.collect()
    journal.open("go")

    assert first.get(TIMEOUT) == 7

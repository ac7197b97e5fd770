"""The table of a delivery's phases, and what each move tells whom. No worker runs here."""

import logging
import threading
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from celery_singleton_lock.worker.main.mover import Mover
from celery_singleton_lock.worker.main.phase import IGNORED_MOVES, MOVES, Phase
from celery_singleton_lock.worker.main.running_jobs import RunningJobs
from celery_singleton_lock.worker.main.waiter import Waiter
from celery_singleton_lock.worker.main.waiter_table import WaiterTable

FINAL = {Phase.ACKNOWLEDGED, Phase.REJECTED, Phase.GIVEN_BACK}
WITH_A_WAITER = {Phase.WAITING, Phase.READY, Phase.IN_POOL, Phase.RUNNING, Phase.MUST_WAIT}


def paths(path=(Phase.RECEIVED,)):
    """Every way through the table that is in no phase more than twice."""
    yield path
    for phase in sorted(MOVES[path[-1]]):
        if Counter(path)[phase] < 2:
            yield from paths((*path, phase))


def own_records(caplog):
    """Threads that earlier tests have started can log too."""
    return [record for record in caplog.records if record.thread == threading.get_ident()]


class Recorder:
    """Takes any call, and adds its name to a list."""

    def __init__(self, name, calls):
        self._name, self._calls = name, calls

    def __getattr__(self, method):
        return lambda *_, **__: self._calls.append(f"{self._name}.{method}")


class MainProcess:
    """A real ``Mover`` and its real tables, with one request. All else only records its calls."""

    def __init__(self):
        self.calls, self.renewed = [], set()
        store, broker, celery, pool, markers = (
            Recorder(name, self.calls) for name in ("redis", "broker", "celery", "pool", "markers")
        )
        self.waiters = WaiterTable(SimpleNamespace(name="worker", remove=self.renewed.discard))
        self.running = RunningJobs(store, broker, prefetches=True)
        self.mover = Mover(store, broker, celery, pool, self.waiters, self.running, markers)
        self.request = SimpleNamespace(
            token="token",
            id="id",
            name="task",
            received_at=0,
            expires=None,
            message=SimpleNamespace(body="[]", headers={}),
            phase=Phase.RECEIVED,
            is_end_recorded=True,
        )
        self.waiter = None

    def move(self, *phases, **how):
        """Returns the calls that the last move made."""
        for phase in phases:
            self.calls.clear()
            if phase is Phase.WAITING:
                self.line_up()
            else:
                is_by_line = self.waiter and self.waiter.phase in WITH_A_WAITER - {Phase.RUNNING}
                self.mover.move(phase, self.waiter if is_by_line else self.request, **how)
            if phase not in WITH_A_WAITER:
                self.waiter = None
        return self.calls

    def line_up(self):
        message = SimpleNamespace(stamps=(), name_may_repeat=False)
        delivery = SimpleNamespace(holder=None, message=message, header_for_copy=dict)
        self.waiter = Waiter(self.request, delivery)
        self.mover.move(Phase.WAITING, self.waiter)
        self.waiters.budget.add(self.waiter, can_drop_body=False)
        self.renewed.add(self.waiter)

    def tables_that_have_it(self):
        waiters = self.waiters
        tables = {
            "waiting": waiters.waiting,
            "ready": waiters.ready,
            "submitted": waiters.submitted,
            "ready_since": waiters.ready_since,
            "budget": waiters.budget.needing_bodies,
            "renewed": self.renewed,
            "running": self.running.requests(),
        }
        return {name for name, table in tables.items() if table}


def test_each_phase_can_be_reached_and_leads_to_a_final_one():
    assert set(MOVES) == {path[-1] for path in paths()} == set(Phase)
    assert {phase for phase, following in MOVES.items() if not following} == FINAL
    assert {phase for path in paths() if path[-1] in FINAL for phase in path} == set(Phase)
    assert not any(to in MOVES[before] for before, to in IGNORED_MOVES)


def test_after_any_moves_a_delivery_is_in_the_tables_of_its_phase_and_no_others(caplog):
    submitted = {"submitted", "ready_since", "renewed"}
    of_a_waiter = {
        Phase.WAITING: {"waiting", "budget", "renewed"},
        Phase.READY: {"ready", "ready_since", "renewed"},
        **dict.fromkeys((Phase.IN_POOL, Phase.RUNNING, Phase.MUST_WAIT), submitted),
    }
    for _, *phases in paths():
        main = MainProcess()

        main.move(*phases)

        phase = main.request.phase
        expected = of_a_waiter[phase] if main.waiter else set()
        assert [phase] == (phases[-1:] or [Phase.RECEIVED])
        assert main.tables_that_have_it() == expected | {"running"} & {phase.value}, phases
    assert own_records(caplog) == []


def test_a_job_that_does_not_wait_costs_nothing_but_its_acknowledgement():
    main = MainProcess()

    assert main.move(Phase.IN_POOL) == main.move(Phase.RUNNING) == []
    assert main.move(Phase.ACKNOWLEDGED) == ["markers.acknowledge"]


@pytest.mark.parametrize(
    ("requeue", "to_broker"),
    [("front", ["broker.give_back"]), ("back", ["broker.send_to_back"]), ("later", [])],
)
def test_redis_saves_a_waiters_place_before_the_broker_gets_its_message(requeue, to_broker):
    main = MainProcess()

    calls = main.move(Phase.WAITING, Phase.GIVEN_BACK, requeue=requeue)

    assert calls == ["celery.forget", "redis.save_turns", *to_broker]


def test_a_job_that_is_given_back_leaves_the_pools_queue_first():
    calls = MainProcess().move(Phase.WAITING, Phase.READY, Phase.IN_POOL, Phase.GIVEN_BACK)

    assert calls == ["pool.take_out", "celery.forget", "redis.save_turns", "broker.give_back"]


def test_a_waiter_whose_body_was_dropped_keeps_its_phase_and_can_move():
    main = MainProcess()
    main.move(Phase.WAITING)
    waiter = main.waiter

    waiter.drop_body()

    assert (waiter.request, waiter.delivery, waiter.phase) == (None, None, Phase.WAITING)
    assert main.move(Phase.READY, Phase.GIVEN_BACK) == ["redis.save_turns", "broker.give_back"]
    assert (waiter.phase, main.tables_that_have_it()) == (Phase.GIVEN_BACK, set())


@pytest.mark.parametrize(("before", "to"), sorted(IGNORED_MOVES))
def test_a_hook_that_celery_calls_after_the_end_changes_nothing(before, to, caplog):
    main = MainProcess()
    main.move(Phase.IN_POOL, Phase.RUNNING, before)
    main.calls.clear()

    assert not main.mover.move(to, main.request)

    assert (main.request.phase, main.calls, own_records(caplog)) == (before, [], [])


def test_a_move_that_the_table_lacks_is_logged_and_still_leaves_nothing_behind(caplog):
    main = MainProcess()

    main.move(Phase.WAITING, Phase.REPUBLISHED)

    (record,) = own_records(caplog)
    assert (record.levelno, record.action) == (logging.ERROR, "bug")
    assert "'waiting' to 'republished'" in record.message
    assert main.tables_that_have_it() == set()


def test_a_message_is_acknowledged_even_if_its_end_cannot_be_recorded(caplog):
    main = MainProcess()
    main.request.is_end_recorded, main.request.saved_holder_and_message = False, None
    main.request.delivery = Mock(side_effect=KeyError)

    assert main.move(Phase.WAITING, Phase.ACKNOWLEDGED) == ["celery.forget", "markers.acknowledge"]
    assert [record.action for record in own_records(caplog)] == ["bug"]

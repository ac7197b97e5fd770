"""The released ``Store`` and its scripts, for tests that use the working tree's data classes."""

import dataclasses
import functools
import importlib
import sys
from types import ModuleType

from celery_singleton_lock.store import Holder, Message, Restorable, verdicts
from harness.versions import package_of
from tests.support.clock import use_the_tests_clock

_PACKAGE = "released_singleton_lock"

#: What the released store calls the methods, arguments and outcomes that have other names here.
_ITS_NAMES = {
    "block_copies": "mind",
    "cannot_follow": "alone",
    "delete_markers": "forget",
    "discarded": "void",
    "draw_ticket": "draw",
    "hold_for_workflow": "span",
    "is_result_shared": "is_lent",
    "keep_outcome": "conclude",
    "mark_closing": "seal",
    "renew_tickets": "tend",
    "save_turns": "give_back",
    "ticket_ttl": "patience",
}
#: The same for the fields of its data classes.
_ITS_FIELDS = {
    "may_deadlock": "crossed",
    "needs_own_id": "pinned",
    "overrides_policy": "overrides",
    "permit_specs": "needs",
    "requires": "wants",
    "run_name": "gen",
    "spanning_tokens": "hosts",
    "stores_result": "stores",
}
_OUR_NAMES = {"Standing": "TicketRenewal"}


@functools.cache
def released(name):
    """One of its modules. The package's ``__init__`` is left out, as it connects to signals."""
    package = sys.modules.setdefault(_PACKAGE, ModuleType(_PACKAGE))
    package.__path__ = [str(package_of("released"))]
    return importlib.import_module(f"{_PACKAGE}.{name}")


def _converted(value, cls, **replaced):
    """An object of ``cls`` with the fields that it has in common with ``value``, under either
    version's name for them."""
    given = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    given = {_ITS_FIELDS.get(name, name): each for name, each in (given | replaced).items()}
    names = {f.name: _ITS_FIELDS.get(f.name, f.name) for f in dataclasses.fields(cls) if f.init}
    return cls(**{name: given[its_name] for name, its_name in names.items() if its_name in given})


def _as_released(value):
    store = released("store")
    if isinstance(value, Message):
        policy = released("config.policies").named(value.policy.name)
        return _converted(value, store.Message, policy=policy)
    if isinstance(value, Holder):
        its_class = vars(released("config.locks"))["Need"]
        specs = [
            its_class(each.name, each.limit, each.label, each.task) for each in value.permit_specs
        ]
        return _converted(value, store.Holder, permit_specs=specs)
    if isinstance(value, Restorable):
        return store.Restorable(value.epoch, value.fence, value.age, value.run)
    if type(value) in (list, tuple):
        return type(value)(map(_as_released, value))
    return _ITS_NAMES.get(value, value) if isinstance(value, str) else value


class ReleasedStore:
    """Each method converts its arguments for the released store, and its verdict back."""

    def __init__(self, settings, monkeypatch):
        users = released("store.connection"), released("store.server")
        use_the_tests_clock(monkeypatch, users, released("store.scripts").script)
        own_settings = _converted(settings, released("config.settings").Settings)
        self._store = store = released("store").Store(own_settings)
        self.settings, self.server, self.pool = settings, store.server, store.pool
        self.pool.read_epoch = self.pool.greet

    def __getattr__(self, method):
        return functools.partial(self._call, getattr(self._store, _ITS_NAMES.get(method, method)))

    def _call(self, method, *args, **options):
        given = _as_released(args)
        answer = method(*given, **{_ITS_NAMES.get(name, name): v for name, v in options.items()})
        for ours, theirs in zip(args, given, strict=True):  # The store writes to its arguments.
            if isinstance(ours, Holder):
                ours.ticket = theirs.ticket
            elif isinstance(ours, Message):
                after = _converted(theirs, Message)
                if (ours.run_name, ours.rank) != (after.run_name, after.rank):
                    ours.assign_run(after.run_name, after.rank)
        if dataclasses.is_dataclass(answer):
            name = type(answer).__name__
            return _converted(answer, getattr(verdicts, _OUR_NAMES.get(name, name)))
        return answer

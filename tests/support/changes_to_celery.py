"""Runs some code, and prints what it has changed in Celery and the libraries beneath it.

Usage: python -m tests.support.changes_to_celery CODE
"""

import importlib
import json
import logging
import sys
import threading

import celery
import celery.signals

LIBRARIES = ("celery", "kombu", "billiard", "amqp", "redis")
#: Only modules that are loaded can be compared. These load all that a worker uses.
MODULES = (
    *("celery.apps.worker", "celery.worker.consumer", "celery.worker.control"),
    *("celery.worker.strategy", "celery.concurrency.prefork", "celery.backends.redis"),
    *("celery.events.dispatcher", "kombu.transport.redis", "kombu.transport.pyamqp"),
)


def contents(value):
    """The objects that make up a value. Holding them keeps their ids from being used again."""
    if type(value) is dict:
        return [value, *value, *value.values()]
    return [value, *value] if type(value) in (list, set) else [value]


def snapshot():
    found = {"threads": threading.enumerate()}
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] not in LIBRARIES:
            continue
        for name, value in list(vars(module).items()):
            found[f"{path}.{name}"] = contents(value)
            if issubclass(type(value), type) and (value.__module__, value.__name__) == (path, name):
                found |= {f"{path}.{name}.{k}": contents(v) for k, v in vars(value).items()}
    # This is Python's own table, to which numpy adds. fakeredis imports numpy if it is installed.
    found.pop("billiard.reduction.ForkingPickler._copyreg_dispatch_table", None)
    for name in celery.signals.__all__:
        found[f"signal {name}"] = list(getattr(celery.signals, name).receivers)
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger):
            found[f"logger {name}"] = [*logger.filters, *logger.handlers, logger.level]
    return found


def main(code):
    for name in MODULES:
        importlib.import_module(name)
    celery.Celery(set_as_current=False).finalize()  # Celery fills some tables at its first use.
    _ = celery.Task, celery.shared_task
    before = snapshot()
    exec(code, {"__name__": "program", "celery": celery})
    after = snapshot()
    changed = [
        name for name in before if list(map(id, before[name])) != list(map(id, after.get(name, ())))
    ]
    print(json.dumps(sorted(changed)))


if __name__ == "__main__":
    main(sys.argv[1])

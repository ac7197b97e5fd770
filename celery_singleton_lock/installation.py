"""What importing the package changes in Celery. ``tests/test_import.py`` has the complete list.

A process that only sends tasks gets nothing of the worker's. ``worker/startup.py`` installs that
when a worker starts.
"""

from __future__ import annotations

import logging

from celery import signals

from .merging import result_sets
from .patches import PatchInstaller, batches, eager, internals, receivers, redis_py, results, routes
from .runtime import report
from .worker import startup

#: These replace nothing. Each checks the private names that any process may come to use.
_CHECKS = (
    internals.check_task_decorator,
    internals.check_model_dumping,
    internals.check_app_state,
    eager.check_settings,
    receivers.check_receiver_list,
    routes.check_router,
    batches.check_batches,
    redis_py.check_socket,
)


def install() -> None:
    """The package calls this once, as it is imported."""
    signals.worker_init.connect(startup.prepare_worker)
    # A spawned prefork child imports the package anew, and gets no worker_init.
    signals.worker_process_init.connect(startup.prepare_child)

    patches = PatchInstaller()
    patches.apply(
        results.join_results_that_share_an_id,
        result_sets.may_share_an_id,
        result_sets.join_by_polling,
    )
    for check in _CHECKS:
        patches.apply(check)
    if patches.failures:
        message = (
            "celery-singleton-lock does not fit the installed Celery, kombu or redis-py, and calls "
            "may fail or be merged wrongly: %s. Use versions that it supports."
        )
        causes = patches.describe_failures()
        report.log(logging.WARNING, "unsupported", message, causes, patches=[*patches.failures])

"""Where a worker cannot hold its broker's messages it holds none, and says so."""

from __future__ import annotations

import logging

from ...runtime import report


def warn_of_plain_path(reason: str) -> None:
    text = (
        "This worker holds no messages for singleton tasks, because %s. Locks are as safe as ever. "
        'But a job that must wait is published again every few seconds, "wait" keeps no order, and '
        "a dead worker's jobs fare as in plain Celery."
    )
    report.log(logging.WARNING, "plain_path", text, reason)

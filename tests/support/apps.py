"""Builds the same Celery app in a test and in its workers."""

import json
import os
from typing import Any

from celery import Celery

SETTINGS_VARIABLE = "TEST_CELERY_SETTINGS"


def make_app(settings: dict[str, Any]) -> Celery:
    """``settings`` may also hold ``task_cls``, which Celery takes only as an argument."""
    settings = json.loads(json.dumps(settings))  # exactly what a worker will see
    app = Celery("tests", task_cls=settings.pop("task_cls", None))
    app.conf.update(settings)
    # shared_task looks for the current app, which is per thread and falls back to the default.
    app.set_default()
    return app


def app_from_environment() -> Celery:
    return make_app(json.loads(os.environ[SETTINGS_VARIABLE]))

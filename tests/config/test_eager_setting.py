"""The library reads ``task_always_eager`` as Celery does, however and whenever it is set."""

from itertools import product
from types import SimpleNamespace

import pytest
from celery import Celery

from celery_singleton_lock.patches.eager import is_eager

pytestmark = pytest.mark.core

NAMES = (
    "task_always_eager",
    "CELERY_ALWAYS_EAGER",
    "CELERY_TASK_ALWAYS_EAGER",
    "jobs_task_always_eager",
)


@pytest.mark.parametrize("namespace", [None, "CELERY", "jobs"])
def test_each_spelling_counts_as_it_does_for_celery(namespace):
    for name, changed, value in product(NAMES, NAMES, (True, False)):
        source = SimpleNamespace(**{name: value})
        app = Celery(set_as_current=False)
        app.config_from_object(source, namespace=namespace)
        assert is_eager(app) is app.conf.task_always_eager, "before the configuration is loaded"
        assert is_eager(app) is app.conf.task_always_eager
        setattr(source, name, not value)
        assert is_eager(app) is app.conf.task_always_eager, "after its source has changed"
        app.conf[changed] = value
        assert is_eager(app) is app.conf.task_always_eager, "after app.conf has changed"

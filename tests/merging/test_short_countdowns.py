"""Native delayed delivery takes no countdown under a second, so the library must make none."""

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask
from tests.support import TIMEOUT
from tests.support.brokers import on_brokers

LATEST = {"base": SingletonTask, "on_duplicate": "latest", "unique_on": []}


@shared_task(**LATEST, debounce=0.5)
def debounced(text):
    return text


@shared_task(**LATEST, max_wait=0.9)
def cut_short(text):
    return text


@pytest.mark.core
@on_brokers("quorum")
@pytest.mark.settings(task_default_exchange_type="topic")
@pytest.mark.parametrize(
    ("task", "options"), [(debounced, {}), (cut_short, {"countdown": 600})], ids=["debounce", "cut"]
)
def test_a_call_is_sent_and_runs(celery_setup, broker, task, options):
    results = [task.apply_async([text], **options) for text in ("older", "newer")]

    assert results[-1].get(TIMEOUT) == "newer"

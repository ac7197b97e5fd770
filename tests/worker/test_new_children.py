"""A forked child does not repeat work that its parent can do once."""

import pytest
from celery import shared_task, signals

from celery_singleton_lock import SingletonTask
from celery_singleton_lock.store.scripts import script
from tests.support import TIMEOUT

scripts_at_fork = []


@signals.worker_process_init.connect
def count_inherited_scripts(**_):
    scripts_at_fork.append(script.cache_info().currsize)


@shared_task(base=SingletonTask)
def job():
    return "done"


@shared_task
def count_own_scripts():
    return script.cache_info().currsize - scripts_at_fork[0]


@pytest.mark.worker(concurrency=1)
def test_its_first_job_puts_no_script_together(celery_setup):
    assert job.delay().get(TIMEOUT) == "done"

    assert count_own_scripts.delay().get(TIMEOUT) == 0

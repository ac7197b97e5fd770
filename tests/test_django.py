"""In a Django project: ``CELERY_`` settings apply, and ``delay_on_commit`` still works."""

import json
import os
import subprocess
import sys

import pytest

from harness import network_guard
from harness.binaries import ROOT
from tests.support import TIMEOUT
from tests.support.leaks import library_keys

# Django is set up once per process, so the project runs in a process of its own.
SETTINGS = """
SECRET_KEY = "test"
DATABASES = {{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}}}
CELERY_BROKER_URL = {broker!r}
CELERY_SINGLETON_LOCK_URL = {locks!r}
"""

SCRIPT = """
import json
import sys
import django
from celery import Celery
from celery.contrib.django.task import DjangoTask
from django.db import transaction
from celery_singleton_lock import SingletonTask

app = Celery(task_cls=sys.argv[1])
app.config_from_object("django.conf:settings", namespace="CELERY")
django.setup()

@app.task(base=SingletonTask)
def reindex(page):
    pass

class ClassBased(SingletonTask):
    def run(self):
        pass

assert isinstance(reindex, DjangoTask)
assert isinstance(app.register_task(ClassBased()), DjangoTask)

def queued():
    with app.connection_for_write() as connection:
        return connection.default_channel.client.llen("celery")

counts = {}
with transaction.atomic():
    reindex.delay_on_commit(1)
    transaction.set_rollback(True)
counts["rolled back"] = queued()
with transaction.atomic():
    reindex.delay_on_commit(1)
    reindex.apply_async_on_commit([1])
    reindex.delay_on_commit(2)
    counts["before the commit"] = queued()
counts["committed"] = queued()
print(json.dumps(counts))
"""


@pytest.mark.core
@pytest.mark.leaves_keys
@pytest.mark.parametrize("task_cls", ["", "celery_singleton_lock:SingletonTask", "celery:Task"])
def test_delay_on_commit_sends_one_message_per_job_at_the_commit(
    redis_server, lock_server, tmp_path, task_cls
):
    settings = SETTINGS.format(broker=redis_server.url, locks=lock_server.url)
    (tmp_path / "shop_settings.py").write_text(settings)

    process = subprocess.run(
        [sys.executable, "-c", SCRIPT, task_cls],
        cwd=tmp_path,
        env=network_guard.passed_on(
            os.environ | {"DJANGO_SETTINGS_MODULE": "shop_settings", "PYTHONPATH": str(ROOT)}
        ),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )

    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == {"rolled back": 0, "before the commit": 0, "committed": 2}
    assert library_keys(lock_server.client)
    assert not library_keys(redis_server.client)

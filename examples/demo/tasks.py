"""The demo's tasks. Each body only sleeps, and records when it did."""

import os

from celery import Celery

from celery_singleton_lock import SingletonTask
from harness import Journal

LEASE = 3
BEAT_PERIOD = 0.5
BEAT_BODY = 1.8

app = Celery("demo", broker=os.environ.get("REDIS_URL"), backend=os.environ.get("REDIS_URL"))
app.conf.beat_schedule = {"report": {"task": "report", "schedule": BEAT_PERIOD}}
journal = Journal()


@app.task(name="plain_sync")
def plain_sync(account_id):
    journal.work("plain_sync", seconds=1)
    return f"account {account_id} synced"


@app.task(name="sync", base=SingletonTask)
def sync(account_id):
    journal.work("sync", seconds=1)
    return f"account {account_id} synced"


@app.task(name="export", base=SingletonTask, lock_ttl=LEASE)
def export():
    journal.work("export", seconds=2 * LEASE)
    return "exported"


@app.task(name="report", base=SingletonTask)
def report():
    journal.work("report", seconds=BEAT_BODY)

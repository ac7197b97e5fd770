"""One body under each policy. It sleeps, and returns the letter that it was called with."""

import os

from celery import Celery

from celery_singleton_lock import SingletonTask
from harness import Journal

BODY = 3
#: The picture's rows, by their titles.
ROWS = {
    '"join"': {},
    "min_interval=8": {"min_interval": 8},
    '"rerun"': {"on_duplicate": "rerun"},
    '"latest"': {"on_duplicate": "latest"},
    '"restart"': {"on_duplicate": "restart"},
    '"wait"': {"on_duplicate": "wait"},
}

app = Celery(broker=os.environ.get("REDIS_URL"), backend=os.environ.get("REDIS_URL"))
journal = Journal()


def body(row, letter):
    journal.work(row, seconds=BODY, letter=letter)
    return letter


TASKS = {
    row: app.task(body, name=f"row{number}", base=SingletonTask, unique_on=[], **options)
    for number, (row, options) in enumerate(ROWS.items())
}

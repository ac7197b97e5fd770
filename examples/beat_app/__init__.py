"""A periodic job that takes longer than its period, and still never overlaps itself.

With a Redis at ``REDIS_URL``, run these from the repository's root, or ``docker compose up``::

    celery -A examples.beat_app worker --loglevel INFO
    celery -A examples.beat_app beat --loglevel INFO
"""

import os
import time

from celery import Celery
from celery.utils.log import get_task_logger

from celery_singleton_lock import SingletonTask

PERIOD = float(os.environ.get("PERIOD", "2"))

logger = get_task_logger(__name__)

app = Celery("beat_app", broker=os.environ["REDIS_URL"])
app.conf.beat_schedule = {
    "refresh the news": {"task": "refresh_feed", "args": ["news"], "schedule": PERIOD},
}


@app.task(base=SingletonTask, name="refresh_feed")
def refresh_feed(feed):
    logger.info("Refreshing %s", feed)
    time.sleep(2.5 * PERIOD)  # the ticks that fall due meanwhile join this run
    logger.info("Refreshed %s", feed)

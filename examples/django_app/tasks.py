import time

from celery import shared_task
from celery.utils.log import get_task_logger
from django.apps import apps

from celery_singleton_lock import SingletonTask

logger = get_task_logger(__name__)


# Saves during a run queue one follow-up, so the last save is always indexed.
@shared_task(base=SingletonTask, on_duplicate="rerun", bind=True)
def reindex(self, article_id):
    article = apps.get_model("django_app.Article").objects.get(pk=article_id)
    logger.info("Indexing article %d", article_id)
    words = " ".join(sorted(set(article.text.lower().split())))
    time.sleep(1)  # stands for a slow search engine

    # The fence keeps a run that was paused past its lease from overwriting a newer one.
    entries = apps.get_model("django_app.SearchEntry").objects
    entries.get_or_create(article=article)
    fence = self.lease.fence
    entries.filter(article=article, fence__lte=fence).update(words=words, fence=fence)

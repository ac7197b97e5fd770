from django.db import models

from .tasks import reindex


class Article(models.Model):
    text = models.TextField()

    def save(self, *args, **kwargs):
        super().save(*args, **kwargs)
        reindex.delay_on_commit(self.pk)


class SearchEntry(models.Model):
    article = models.OneToOneField(Article, models.CASCADE, primary_key=True)
    words = models.TextField(default="")
    fence = models.BigIntegerField(default=0)

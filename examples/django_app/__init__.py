"""A Django app that reindexes an article on every save, without piling up jobs or missing a save.

With a Redis at ``REDIS_URL``, from the repository's root::

    export DJANGO_SETTINGS_MODULE=examples.django_app.settings
    python -m django migrate --run-syncdb
    celery -A examples.django_app worker --loglevel INFO
    python -m django shell -c "Article.objects.create(text='Hello, world')"
"""

from .celery import app

__all__ = ["app"]

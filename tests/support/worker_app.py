"""What the tests' workers are given as ``celery -A``."""

from tests.support.apps import app_from_environment

app = app_from_environment()

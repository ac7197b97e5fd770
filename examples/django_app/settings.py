import os

SECRET_KEY = "only an example"
INSTALLED_APPS = ["examples.django_app"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("DATABASE", "example.sqlite3"),
    }
}

CELERY_BROKER_URL = os.environ["REDIS_URL"]  # the locks live there too

"""What the tests' workers are given as ``celery -A``."""

import os

from tests.support.apps import app_from_environment
from tests.support.records import RECORDS_VARIABLE, keep_records

if RECORDS_VARIABLE in os.environ:
    keep_records()

app = app_from_environment()

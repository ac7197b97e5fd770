"""What the tests' workers are given as ``celery -A``."""

import os

from celery.signals import worker_ready

from tests.support.apps import app_from_environment
from tests.support.listening import listen_for_commands
from tests.support.records import RECORDS_VARIABLE, keep_records

if RECORDS_VARIABLE in os.environ:
    keep_records()
worker_ready.connect(listen_for_commands)

app = app_from_environment()

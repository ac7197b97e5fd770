"""The app of a worker that has the drop-ins, and from which the real packages were uninstalled."""

import sys

from tests.drop_in.tasks import define
from tests.support.worker_app import app

sys.modules.update(celery_once=None, celery_singleton=None)
define(app, "new")

"""The app of a worker that still has the real packages."""

from tests.drop_in.tasks import define
from tests.support.worker_app import app

define(app, "old")

"""An app whose Sentry events go to the journal. Only workers import it."""

import sentry_sdk
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from tests.support import journal
from tests.support.worker_app import app

__all__ = ["app"]


class ToJournal(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            journal.work("sentry", id=event.get("tags", {}).get("celery_task_id"))


sentry_sdk.init(
    dsn="",
    transport=ToJournal(),
    spotlight=False,
    traces_sample_rate=1.0,
    default_integrations=False,
    integrations=[CeleryIntegration(), LoggingIntegration()],
)

"""An app under the tracer that ``TEST_TRACER`` names. Only subprocesses import it.

As a program, it calls once for each tenant that it is given, each time in a new trace.
"""

import json
import os
import sys

from celery_singleton_lock import SingletonTask
from tests.support import journal
from tests.support.apps import app_from_environment
from tests.support.records import RECORDS_VARIABLE, keep_records


def start_sentry():
    import sentry_sdk
    from sentry_sdk.integrations.celery import CeleryIntegration
    from sentry_sdk.transport import Transport

    class SendsNothing(Transport):
        def capture_envelope(self, envelope):
            pass

    sentry_sdk.init(
        dsn="",
        transport=SendsNothing(),
        spotlight=False,
        traces_sample_rate=1.0,
        default_integrations=False,
        integrations=[CeleryIntegration()],
    )

    def new_trace(name):
        sentry_sdk.traces.new_trace()
        return sentry_sdk.traces.start_span(name=name)

    return new_trace


def start_opentelemetry():
    from opentelemetry import trace
    from opentelemetry.instrumentation.celery import CeleryInstrumentor
    from opentelemetry.sdk.trace import TracerProvider

    trace.set_tracer_provider(TracerProvider())  # with no exporter
    CeleryInstrumentor().instrument()
    return trace.get_tracer(__name__).start_as_current_span


STARTS = {"sentry": start_sentry, "opentelemetry": start_opentelemetry}
new_trace = STARTS[os.environ["TEST_TRACER"]]()
if RECORDS_VARIABLE in os.environ:
    keep_records()
app = app_from_environment()


@app.task(base=SingletonTask, name="report", bind=True)
def report(self):
    tenant = self.request.get("tenant")
    journal.work("report", gate="go", tenant=tenant)
    if not self.request.retries:
        raise self.retry(countdown=0)
    return tenant


def call_for(tenant):
    with new_trace("request"):
        return report.apply_async(headers={"tenant": tenant}).id


if __name__ == "__main__":
    print(json.dumps([call_for(tenant) for tenant in sys.argv[1:]]))

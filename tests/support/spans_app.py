"""An app under OpenTelemetry's SDK, whose spans go to the journal. Only subprocesses import it.

As a program, it calls the task that it is given with each further argument,
each time in a new trace.
"""

import json
import os
import sys

from celery.signals import task_postrun
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

from celery_singleton_lock import LockLost, SingletonTask, hold
from tests.support import journal
from tests.support.apps import app_from_environment
from tests.support.records import RECORDS_VARIABLE, keep_records


class ToJournal(SpanExporter):
    def export(self, spans):
        for span in spans:
            journal.work("span", lease="none: this is no body", **json.loads(span.to_json()))


provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(ToJournal()))
trace.set_tracer_provider(provider)
CeleryInstrumentor().instrument()
# As under opentelemetry-instrument, its receiver ends the span before the library's is called.
task_postrun.receivers.insert(0, task_postrun.receivers.pop())

if RECORDS_VARIABLE in os.environ:
    keep_records()
app = app_from_environment()


@app.task(base=SingletonTask, name="sync", locks=["account:{number}"])
def sync(number):
    with hold(f"ledger:{number}"):
        journal.work("sync", gate="go")


@app.task(base=SingletonTask, name="report")
def report(number):
    journal.work("report", gate="go")


@app.task(base=SingletonTask, name="hung", max_hold=1000, bind=True)
def hung(self):
    if not self.request.retries:
        try:
            self.lease.started -= 1000  # So max_hold ends here, and nowhere else.
            journal.wait_at("never")
        except LockLost:
            raise self.retry(countdown=0) from None


def call(name, number):
    with trace.get_tracer(__name__).start_as_current_span("request"):
        return app.tasks[name].delay(number).id


if __name__ == "__main__":
    print(json.dumps([call(sys.argv[1], number) for number in sys.argv[2:]]))

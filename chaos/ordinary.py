"""The control's whole app, and the part of the other side's that does not use the library.

Each task takes a ``plan``: the call's number, its kind, and how many steps its body lasts.
"""

import functools
import json
import os
import time

from celery import Celery, signals
from celery.app.amqp import AMQP

from chaos.log import SETTINGS, record
from chaos.scenario import STEP

LATE = {"acks_late": True, "reject_on_worker_lost": True}


class RecordingAMQP(AMQP):
    """Records the broker's answer to a publish that fails. No signal of Celery's tells that."""

    @functools.cached_property
    def send_task_message(self):
        send = self._create_task_sender()

        def send_and_record(producer, name, message, **options):
            began = time.monotonic()
            try:
                return send(producer, name, message, **options)
            except Exception as error:
                task_id = message.headers["id"]
                record("refused", task=name, id=task_id, began=began, error=repr(error))
                raise

        return send_and_record


app = Celery("chaos", amqp=f"{__name__}:{RecordingAMQP.__name__}")
app.conf.update(json.loads(os.environ[SETTINGS]))


@app.task(bind=True, ignore_result=True)
def early(self, plan):
    _work(self, plan)


@app.task(bind=True, ignore_result=True, **LATE)
def late(self, plan):
    _work(self, plan)


def _work(task, plan: dict) -> None:
    run, seconds = os.urandom(6).hex(), plan["steps"] * STEP
    record("ordinary_start", run=run, id=task.request.id, seconds=seconds)
    time.sleep(seconds)
    record("ordinary_end", run=run)


@signals.task_received.connect
def _received(request, **_):
    record("received", id=request.id, again=bool(request.delivery_info.get("redelivered")))

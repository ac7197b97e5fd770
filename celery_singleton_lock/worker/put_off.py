"""Publishing a delivered message again, unchanged and not as a retry."""

from __future__ import annotations

import logging
import random
from dataclasses import replace
from typing import TYPE_CHECKING

from kombu.serialization import registry

from ..merging.envelope import HEADER, Envelope
from ..runtime import report
from .delivery import Delivery, ignores_result

if TYPE_CHECKING:
    from celery.app.task import Context


def backoff(envelope: Envelope) -> float:
    """None at first, because it will line up when it arrives. A broker counts whole seconds."""
    return envelope.put_offs and random.uniform(1, min(1 + envelope.put_offs, 4))


def put_off(delivery: Delivery, request: Context, countdown: float = 0) -> bool:
    """Whether the broker has it."""
    task, envelope = delivery.task, delivery.call.envelope
    options = dict(task.signature_from_request(request).options)
    options.pop("redelivered", None)
    options["headers"] = {
        **(options.get("headers") or {}),
        HEADER: replace(envelope, put_offs=envelope.put_offs + 1).header(),
        "parent_id": request.parent_id,
        "ignore_result": ignores_result(task, request),
    }
    options["headers"].pop("redelivered", None)
    options |= {
        "countdown": countdown or None,
        "serializer": registry.type_to_name.get(delivery.receipt.content_type, task.serializer),
        "compression": request.get("compression"),
        "argsrepr": request.get("argsrepr"),
        "kwargsrepr": request.get("kwargsrepr"),
        "ignore_result": True,  # so that this process does not listen for it; the header decides
    }
    try:
        task.app.send_task(task.name, request.args, request.kwargs, add_to_parent=False, **options)
    except Exception as error:  # Each transport has errors of its own, and none may lose the job.
        message = "%s[%s] cannot be put off, and stays with this worker: the broker gave %s"
        args = (task.name, request.id, type(error).__name__)
        report.log(logging.WARNING, "not_put_off", message, *args, task_id=request.id)
        return False
    return True

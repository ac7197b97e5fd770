"""Imported by a worker whose log level would hide the line that says it is ready."""

import sys

from celery.signals import worker_ready


@worker_ready.connect
def announce(sender, **_) -> None:
    print(f"{sender.hostname} ready.", file=sys.__stdout__, flush=True)

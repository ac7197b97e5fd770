"""A process that makes the calls that it is told to, over XML-RPC on loopback, and records them."""

import sys
import time
from typing import Any
from xmlrpc.server import SimpleXMLRPCServer

from celery import uuid

from celery_singleton_lock import DuplicateTask
from chaos import tasks
from chaos.log import record
from harness.ports import HOST

READY = "Taking calls."


def make_call(kind: str, name: str, args: list, countdown: float | None, tenant: str | None):
    task, plan = getattr(tasks, name), args[-1]
    options: dict[str, Any] = {"headers": {tasks.TENANT: tenant}} if tenant else {}
    call: dict[str, Any] = {"call": plan["call"], "kind": kind, "job": plan["job"]}
    call |= {"tenant": tenant, "countdown": countdown, "acks_late": task.acks_late}
    call |= {"version": tasks.VERSION, "at": time.monotonic()}
    try:
        if kind == "chain":
            call["head"] = uuid()
            result = (task.s(*args).set(task_id=call["head"], **options) | tasks.tail.s()).delay()
        elif kind == "send_task":
            result = tasks.app.send_task(task.name, args, **options)
        else:
            options |= {"on_duplicate": "wait"} if kind == "override" else {}
            result = task.apply_async(args, countdown=countdown, **options)
            call["joined"] = getattr(result, "joined", False)
        call["id"] = result.id
    except DuplicateTask as duplicate:
        call["id"] = duplicate.task_id
    except Exception as error:
        call["error"] = repr(error)
    record("call", end=time.monotonic(), **call)


if __name__ == "__main__":
    server = SimpleXMLRPCServer((HOST, int(sys.argv[1])), logRequests=False, allow_none=True)
    server.register_function(make_call)
    print(READY, flush=True)
    server.serve_forever()

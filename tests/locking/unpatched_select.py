"""Prints the error of ``async with hold()`` in a process whose ``select`` gevent has left alone."""

# ruff: noqa: E402  The patching comes before the other imports.

from gevent import monkey

monkey.patch_all(thread=False, select=False)

import asyncio
import json

from celery_singleton_lock import ConfigurationError, hold
from harness import network_guard
from tests.support.apps import app_from_environment

network_guard.enforce()


async def take_lock():
    async with hold("a", app=app_from_environment()):
        pass


try:
    asyncio.run(asyncio.wait_for(take_lock(), 5))
except ConfigurationError as error:
    print(json.dumps(str(error)))

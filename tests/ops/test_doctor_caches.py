"""``doctor`` finds the Django caches whose ``clear()`` would delete the locks."""

import json
import os
import subprocess
import sys

import pytest

from harness import Proxy, network_guard
from harness.binaries import ROOT
from tests.support import TIMEOUT

# Django is set up once per process, so the project runs in a process of its own.
SCRIPT = """
import json, sys
from celery import Celery
from django.conf import settings
from celery_singleton_lock import control

settings.configure(CACHES=json.loads(sys.argv[2]))
findings = control.doctor(app=Celery(broker=sys.argv[1]))
print(json.dumps([vars(each) for each in findings if each.check == "cache"]))
"""


@pytest.mark.parametrize("backend", ["django.core.cache.backends.redis", "django_redis.cache"])
def test_a_cache_in_the_locks_database_is_found_however_it_is_spelled(
    backend, start_redis, tmp_path_factory
):
    pytest.importorskip(backend.partition(".")[0])
    socket = tmp_path_factory.mktemp("redis") / "s"
    server, other = start_redis("--unixsocket", str(socket)), start_redis()
    here = f"redis://127.0.0.1:{server.port}"
    with Proxy(server.port) as proxy:
        shared = {
            "same": f"{here}/2",
            "by name": f"redis://localhost:{server.port}?db=2",
            "by socket": f"unix://{socket}?db=2",
            "by proxy": f"redis://127.0.0.1:{proxy.port}/2",
            "with replicas": f"{here}/2,redis://127.0.0.1:{other.port}/2",
        }
        apart = {"database": here, "server": [f"redis://127.0.0.1:{other.port}/2"]}
        unknown = {"refused": f"redis://nobody:secret@127.0.0.1:{other.port}/2"}
        caches = {
            alias: {"BACKEND": f"{backend}.RedisCache", "LOCATION": location}
            for alias, location in (shared | apart | unknown).items()
        }
        caches["default"] = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
        output = subprocess.check_output(
            [sys.executable, "-c", SCRIPT, f"{here}/2", json.dumps(caches)],
            cwd=ROOT,
            env=network_guard.passed_on(dict(os.environ)),
            text=True,
            timeout=TIMEOUT,
        )

    findings = {each["found"].split("'")[2]: each for each in json.loads(output)}
    assert {alias: each["level"] for alias, each in findings.items()} == (
        dict.fromkeys(shared | unknown, "warning") | dict.fromkeys(apart, "ok")
    )
    assert {alias for alias in findings if "cache.clear()" in findings[alias]["found"]} == {*shared}
    assert "secret" not in output

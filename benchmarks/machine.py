"""The hardware and versions that a run's figures belong to."""

import os
import platform
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import psutil

from harness import RedisServer


def version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def describe(contenders: Iterable[str]) -> str:
    with RedisServer() as server:
        info = server.client.info("server")
    kind = info.get("server_name", "redis")
    packages = dict.fromkeys(["celery", "kombu", "redis", "hiredis", *contenders])
    return (
        f"{_processor()}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GB, "
        f"{platform.system()}, load {os.getloadavg()[0]:.1f} at the start\n"
        f"{platform.python_implementation()} {platform.python_version()}, "
        f"{kind}-server {info[f'{kind}_version']} on loopback\n"
    ) + ", ".join(f"{name} {version(name) or 'not installed'}" for name in packages)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return model[1] if model else platform.processor() or platform.machine()

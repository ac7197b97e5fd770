"""One scrape of the Prometheus example. Importing that connects receivers for good."""

import json

from prometheus_client import CollectorRegistry, generate_latest

from examples.metrics import Waiters
from tests.support.apps import app_from_environment

if __name__ == "__main__":
    registry = CollectorRegistry()
    registry.register(Waiters(app_from_environment(), timeout=2))
    print(json.dumps(generate_latest(registry).decode()))

"""Whatever a worker starts ends with it, so a test suite can embed as many as it likes."""

import pytest

from tests.support.programs import run_caller

pytestmark = pytest.mark.worker(count=0)


def test_embedded_workers_leave_no_more_behind_than_without_the_library(celery_setup):
    plain, singleton = (
        run_caller(celery_setup, "tests.support.embedded_workers", "solo", "2", kind)
        for kind in ("plain", "singleton")
    )

    assert (singleton["threads"], singleton["workers"]) == (["MainThread"], 0)
    assert singleton["clients"] <= plain["clients"]
    assert singleton["files"] <= plain["files"]

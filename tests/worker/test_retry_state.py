"""The patch that keeps ``Request.cancel`` from storing ``RETRY``, without a worker."""

from types import SimpleNamespace

from celery import Celery

from celery_singleton_lock.worker.patches import Patches, requests


def request_of(backend):
    return SimpleNamespace(id="cancelled", task=SimpleNamespace(backend=backend))


def test_only_that_request_is_skipped_and_only_in_the_block():
    app = Celery(broker="memory://", backend="cache+memory://", set_as_current=False)
    assert Patches().apply(requests.check_retry_state, app)

    with requests.without_retry_state(request_of(app.backend)):
        for task_id in ("cancelled", "another"):
            app.backend.mark_as_retry(task_id, ValueError())
    states = [app.backend.get_state(task_id) for task_id in ("cancelled", "another")]
    app.backend.mark_as_retry("cancelled", ValueError())

    assert [*states, app.backend.get_state("cancelled")] == ["PENDING", "RETRY", "RETRY"]


def test_a_backend_without_the_method_is_reported_and_a_cancel_still_runs():
    patches, backend, ran = Patches(), object(), []

    patches.apply(requests.check_retry_state, SimpleNamespace(backend=backend))
    with requests.without_retry_state(request_of(backend)):
        ran.append(True)

    assert patches.failures == {"Backend.mark_as_retry": "object has no mark_as_retry"}
    assert ran

"""``"latest"`` ends on the newest call, also if calls were made while the lock store was down."""

import pytest
from celery import shared_task

from celery_singleton_lock import SingletonTask, hold
from tests.support import TIMEOUT, journal, wait_until
from tests.support.deliveries import wait_in_line
from tests.support.lines import LONG_TTL

pytestmark = [pytest.mark.settings(singleton_lock_ttl=LONG_TTL), pytest.mark.worker(concurrency=2)]


@shared_task(base=SingletonTask, on_duplicate="latest", unique_on=["document"])
def save(document, edit):
    journal.work(document, edit=edit)
    return edit


def last_edits(documents):
    return {document: journal.runs(document)[-1].details["edit"] for document in documents}


def wait_for_all(results):
    wait_until(lambda: all(result.ready() for result in results), "every call to end")


@pytest.mark.worker(count=2)
def test_edits_made_during_an_outage_end_on_the_newest(celery_setup, lock_proxy):
    documents = [f"document {number}" for number in range(11)]
    lock_proxy.refuse()
    results = [save.delay(document, edit) for edit in range(6) for document in documents]
    wait_in_line(celery_setup, *results)
    lock_proxy.heal()
    wait_for_all(results)

    assert last_edits(documents) == dict.fromkeys(documents, 5)
    assert [result.get(TIMEOUT) for result in results[-11:]] == [5] * 11


@pytest.mark.worker(count=0)
def test_the_order_of_the_calls_counts_and_not_that_of_their_arrival(celery_setup, lock_proxy):
    """Each document gets two edits. The queue "slow" is read only after the other is done."""
    moments = [("before", "during"), ("during", "during"), ("during", "after")]
    plans = {
        f"{older} and {newer}, {late} is late": ({"older": older, "newer": newer}, late)
        for older, newer in moments
        for late in ("older", "newer")
    }
    results = {"celery": [], "slow": []}

    def edit_now(moment):
        for document, (edits, late) in plans.items():
            for edit in (edit for edit, when in edits.items() if when == moment):
                queue = "slow" if edit == late else "celery"
                results[queue].append(save.apply_async([document, edit], queue=queue))

    edit_now("before")
    lock_proxy.refuse()
    edit_now("during")
    lock_proxy.heal()
    with hold("the store is back", app=celery_setup.app, wait=TIMEOUT):
        edit_now("after")
    celery_setup.start_worker(args=["--queues=celery"])
    wait_for_all(results["celery"])
    celery_setup.app.control.add_consumer("slow")
    wait_for_all(results["slow"])

    assert last_edits(plans) == dict.fromkeys(plans, "newer")

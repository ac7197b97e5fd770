"""Calls of the tasks in docs/typing.md. Both checkers fail on an ignore that is not needed."""
# ruff: noqa: PGH003

from billing import invoice, remind
from celery import shared_task

from celery_singleton_lock import Lease, SingletonTask, hold


@shared_task(base=SingletonTask)
def plain(account_id: int) -> None: ...


async def calls() -> tuple[str, bool, bool, Lease]:
    invoice.delay("7")  # type: ignore
    invoice.delay()  # type: ignore
    invoice("7")  # type: ignore
    remind.delay(account_id="7")  # type: ignore
    invoice(7).no_such_method()  # type: ignore
    invoice.delay_on_commit("7")  # type: ignore
    remind.delay_on_commit()  # type: ignore
    invoice.delay_on_commit(7).get()  # type: ignore
    invoice.delay_on_commit(7)
    remind.delay_on_commit(account_id=7)
    invoice.apply_async_on_commit([7], countdown=5)
    plain.delay_on_commit(7)
    plain.apply_async_on_commit(kwargs={"account_id": 7})
    plain.delay(7)
    invoice.lock_status(7)
    async with hold("a") as lease:
        return invoice(7), invoice.delay(7).joined, remind.delay(account_id=7).joined, lease

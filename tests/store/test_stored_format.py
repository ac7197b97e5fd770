"""Format 1, as stored. Later releases must read these samples: add new ones, and change none."""

import datetime
import decimal
import json
import uuid

import pytest
from celery import shared_task

from celery_singleton_lock import LockUnavailable, SingletonTask, hold
from celery_singleton_lock.config.identity import Identity
from celery_singleton_lock.merging import header
from celery_singleton_lock.store import store_of

pytestmark = pytest.mark.core

FAR = 9_000_000_000_000
SEVEN = "32a7d5885ba49abbce3f40ad8fb71bcf"


@shared_task(base=SingletonTask, name="stored", min_interval=60)
def sync(account):
    pass


@pytest.mark.parametrize(
    ("value", "identity"),
    [
        (7, SEVEN),
        (["é", None, True, -1.5, {"b": 1, "a": {2}}], "4a58d6a5ad3037d541ed3a99b02e5761"),
        (
            [uuid.UUID(int=1), decimal.Decimal("1.10"), datetime.date(2026, 1, 2), b"\xff"],
            "75199091c3d06409ea47b0963e6fd2be",
        ),
    ],
)
def test_identities_stay_the_same(value, identity):
    assert Identity("sync", lambda account: 0, None, "json").of({"account": value}) == identity


def test_the_header_is_read_whole():
    fields = {"id": "i", "call": "c", "job": "j", "gen": "g", "rank": "2", "ticket": "3"}
    fields |= {"watched": True, "firm": True, "put_offs": 4}

    assert header.read({"singleton_lock": {"v": 1, **fields}}, "i") == {"v": 1, **fields}


@pytest.fixture
def store_record(app, redis_server):
    client = redis_server.client
    client.hset("{singleton}:1:epoch", mapping={"id": "1000 fresh ttl ", "stamp": f"{FAR}000"})
    store_of(app).pool.read_epoch()

    def store_record(name, state, **permits):
        fields = {"state": state | {"ends": FAR}, **permits}
        client.hset(
            f"{{singleton}}:1:{name}", mapping={k: json.dumps(v) for k, v in fields.items()}
        )

    return store_record


TAKEN = {"taken": {"1": 1}, "soonest": FAR, "longest": FAR}
PERMIT = {
    "limit": 1,
    "ends": FAR,
    "fence": "5",
    "epoch": "1000",
    "since": 1,
    "beat": 1,
    "doubt": FAR,
}
PERMIT |= {
    "worker": "w",
    "pid": 1,
    "task": "stored",
    "id": "it",
    "call": "c",
    "gen": "g",
    "stored": True,
}
CLAIM = {
    "kind": "now",
    "call": "c",
    "id": "it",
    "epoch": "1000",
    "since": 1,
    "due": 1,
    "stored": True,
}
RECENT = {"id": "it", "gen": "g", "stored": True, "finished": True, "ends": FAR}


@pytest.mark.leaves_keys
@pytest.mark.parametrize(
    ("state", "permits"),
    [
        ({"claims": {"g": CLAIM | {"doubt": FAR, "ends": FAR}}}, {}),
        (TAKEN | {"run": "token"}, {"token": PERMIT}),
        ({"recent": RECENT}, {}),
    ],
    ids=["queued", "running", "recent"],
)
def test_a_stored_job_is_joined(store_record, state, permits):
    store_record(f"job:stored:{SEVEN}", state, **permits)

    assert sync.delay(7).id == "it"


@pytest.mark.leaves_keys
def test_a_stored_lock_excludes_and_the_stored_fence_is_passed(app, store_record):
    store_record("lock:a", TAKEN, token=PERMIT)

    with pytest.raises(LockUnavailable), hold("a", wait=0, app=app):
        pass
    with hold("b", app=app) as lease:
        assert lease.fence > FAR * 1000

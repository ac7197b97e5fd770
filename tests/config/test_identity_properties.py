"""For all that kombu's serializers carry, a call is the same job before and after the wire.

A worker sees arguments that have been through the serializer. So if calling with those always
joins the original call, caller and worker agree.
"""

import itertools
from datetime import timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from kombu import serialization

from celery_singleton_lock import SingletonTask

pytestmark = [
    pytest.mark.leaves_keys,
    pytest.mark.settings(singleton_lock_ttl=600),
    pytest.mark.usefixtures("same_examples"),
]

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

integers = st.integers(-(2**63), 2**63 - 1)
text = st.text(max_size=8)
plain = st.none() | st.booleans() | integers | st.floats(allow_nan=False) | text
zones = st.sampled_from(
    [None, timezone.utc, timezone(timedelta(hours=5.5)), ZoneInfo("Asia/Tokyo")]
)
dated = st.datetimes(timezones=zones) | st.dates()
rich = dated | st.times() | st.uuids() | st.decimals(allow_nan=False) | st.binary(max_size=8)


def nested(leaves, keys):
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.tuples(inner, inner)
            | st.dictionaries(keys, inner, max_size=3)
        ),
        max_leaves=8,
    )


VALUES = {
    "json": nested(plain | rich, keys=plain),
    "pickle": nested(
        plain | rich | st.frozensets(integers | text, max_size=4),
        keys=plain | st.uuids() | st.tuples(integers, text),
    ),
    "msgpack": nested(plain | st.binary(max_size=8), keys=text),
    "yaml": nested(plain | st.dates() | st.binary(max_size=8), keys=integers | text),
}


def through_the_wire(value, serializer):
    content_type, encoding, body = serialization.dumps([value], serializer)
    return serialization.loads(body, content_type, encoding, force=True)[0]


def with_dicts_reversed(value):
    if isinstance(value, dict):
        return {key: with_dicts_reversed(value[key]) for key in reversed(value)}
    if isinstance(value, list | tuple):
        return type(value)(map(with_dicts_reversed, value))
    return value


@pytest.fixture
def same_job(app):
    """Whether the second of two calls, each with one of the values, joins the first."""
    trials = itertools.count()

    @app.task(base=SingletonTask, shared=False, ignore_result=True)
    def job(trial, value):
        pass

    def compare(first, second, serializer="json"):
        trial = next(trials)
        ids = {job.apply_async([trial, v], serializer=serializer).id for v in (first, second)}
        return len(ids) == 1

    return compare


@pytest.mark.parametrize("serializer", VALUES)
@seeded
@given(data=st.data())
def test_a_value_is_the_same_job_as_the_value_a_worker_receives(same_job, serializer, data):
    value = data.draw(VALUES[serializer])

    assert same_job(value, through_the_wire(value, serializer), serializer)


@pytest.mark.parametrize("serializer", ["json", "pickle"])
@seeded
@given(value=nested(plain | rich, keys=text))
def test_the_order_of_a_dict_never_matters(same_job, serializer, value):
    assert same_job(value, with_dicts_reversed(value), serializer)


@seeded
@given(first=VALUES["json"], second=VALUES["json"])
@example(first=["a", "b"], second=["a,b"])
@example(first=[[1], 2], second=[1, [2]])
@example(first={"a": 1}, second=[["a", 1]])
@example(first=None, second="null")
@example(first=2**53, second=2**53 + 1)
def test_values_that_a_worker_can_tell_apart_are_different_jobs(same_job, first, second):
    assume(through_the_wire(first, "json") != through_the_wire(second, "json"))

    assert not same_job(first, second)

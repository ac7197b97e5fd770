"""Under each way to spell a setting, it is read, or the error gives the spelling that is."""

from types import SimpleNamespace

import pytest
from celery import Celery

from celery_singleton_lock import ConfigurationError
from celery_singleton_lock.config.settings import Settings

pytestmark = pytest.mark.core

#: Each setting, with a value, the field of ``Settings`` that it sets, and what that becomes.
SETTINGS = {
    "url": ("redis://locks/1", "url", "redis://locks/1"),
    "options": ({"client_name": "a"}, "options", {"client_name": "a"}),
    "prefix": ("shop", "prefix", "{shop}:1:"),
    "ttl": ("5", "ttl", 5),
    "headers": ("tenant", "headers", ("tenant",)),
    "allow_eviction": ("yes", "allow_eviction", True),
}
#: Celery's ways to configure an app: its namespace, and the name of the broker's setting there.
STYLES = {
    "lower case": (None, "broker_url"),
    "old names": (None, "BROKER_URL"),
    "namespace": ("CELERY", "CELERY_BROKER_URL"),
    "own namespace": ("SHOP", "SHOP_BROKER_URL"),
}


def read(style, **settings):
    """Nothing here connects."""
    namespace, broker = STYLES[style]
    app = Celery("settings", set_as_current=False)
    module = SimpleNamespace(**{broker: "redis://cache/0"}, **settings)
    app.config_from_object(module, namespace=namespace)
    return Settings.of(app)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("start", ["", "CELERY_", "SHOP_", "lower case", "celery_", "task_"])
def test_each_setting_is_read_or_the_error_names_the_spelling_that_is(style, start):
    namespace = STYLES[style][0]
    if start == "SHOP_" and namespace != "SHOP":
        start = "CELERYD_"
    for name, (value, field, expected) in SETTINGS.items():
        plain = f"singleton_lock_{name}"
        key = start.replace("lower case", "") + (plain if start.islower() else plain.upper())
        right = f"{namespace}_{plain.upper()}" if namespace else plain

        if key not in (right, plain):
            with pytest.raises(ConfigurationError, match=f"no setting {key}: .* as {right}\\."):
                read(style, **{key: value})
        assert getattr(read(style, **{key: value, right: value}), field) == expected
        assert getattr(read(style, **{plain: value}), field) == expected


@pytest.mark.parametrize(
    ("style", "key", "value", "advice"),
    [
        ("own namespace", "SHOP_SINGLETON_LOCK_TLL", 5, "SHOP_SINGLETON_LOCK_TTL"),
        ("lower case", "singleton_locks_url", "redis://locks", "singleton_lock_url"),
        ("namespace", "CELERY_SINGLETONLOCK_TTL", 5, "CELERY_SINGLETON_LOCK_TTL"),
        ("namespace", "CELERY_SINGLETON_LOCK", {"url": "redis://locks"}, "_LOCK_URL"),
        ("lower case", "task_on_duplicate", "raise", "task_annotations"),
        ("lower case", "singleton_lock_on_duplicate", "raise", "task_annotations"),
        ("namespace", "CELERY_TASK_UNIQUE_ON", [], "task_annotations"),
    ],
)
def test_a_name_that_is_no_setting_is_explained(style, key, value, advice):
    with pytest.raises(ConfigurationError, match=f"no setting {key}: .*{advice}"):
        read(style, **{key: value})


@pytest.mark.parametrize(
    "settings",
    [
        {"SINGLETON_LOCK_URL": None, "SINGLETON_LOCK_PREFIX": ""},
        {"ON_DUPLICATE": "skip", "SINGLETON_TTL": 5, "LOCK_TTL": 5, "SINGLETON_LOCK": True},
        {"SHOP_SINGLETON_LOCK_EXPIRY": 5, "SHOP_ONCE": {"backend": "a"}},
        {"CELERY_BROKER_URL": "redis://other", "CELERY_SINGLETON_LOCK_URL": "redis://other"},
    ],
    ids=["unset", "the project's own", "another library's", "another app's"],
)
def test_what_is_not_meant_for_this_app_is_left_alone(settings):
    assert read("own namespace", **settings) == read("own namespace")


BOTH = ("tenant", "org")


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ('["tenant"]', ("tenant",)),
        ("['tenant', 'org']", BOTH),
        ("[tenant, org]", BOTH),
        ("tenant org", BOTH),
        ("tenant;org\n", BOTH),
        (["tenant,org"], BOTH),
        (['["tenant"', ' "org"]'], BOTH),
        (["Tenant Name"], ("Tenant Name",)),
        ("[]", ()),
        ([], ()),
        (" ", None),
        ([""], None),
        ("None", None),
    ],
    ids=repr,
)
def test_a_list_of_headers_is_read_however_it_is_typed(typed, names):
    assert read("lower case", singleton_lock_headers=typed).headers == names


@pytest.mark.parametrize("typed", ["*", ["x-tenant-*"]], ids=repr)
def test_a_pattern_is_not_taken_for_a_headers_name(typed):
    with pytest.raises(ConfigurationError, match="takes no pattern"):
        read("lower case", singleton_lock_headers=typed)

import pytest

from tests.upgrade.fleet import Fleet


@pytest.fixture
def extra_settings():
    """The lease outlasts every timeout, so nothing here passes because one lapsed."""
    return {"imports": ["tests.upgrade.tasks"], "singleton_lock_ttl": 90}


@pytest.fixture
def fleet(launcher):
    return Fleet(launcher)

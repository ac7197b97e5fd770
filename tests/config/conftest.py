import pytest
from hypothesis.internal.conjecture import providers


@pytest.fixture
def same_examples(monkeypatch):
    """Even with a fixed seed, Hypothesis draws some values from the literals in every imported
    module of the project. Without this, a test's examples depend on which tests ran before it."""
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    providers.CONSTANTS_CACHE.cache.clear()
    yield
    providers.CONSTANTS_CACHE.cache.clear()

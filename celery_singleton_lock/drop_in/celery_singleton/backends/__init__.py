"""Where the keys are kept."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from .base import BaseBackend
from .redis import RedisBackend

if TYPE_CHECKING:
    from celery import Celery

    from ..config import Config

__all__ = ["BaseBackend", "RedisBackend", "get_backend"]

_backends: WeakKeyDictionary[Celery, Any] = WeakKeyDictionary()


def get_backend(config: Config) -> Any:
    """The app's one backend, which is made on first use."""
    if config.app not in _backends:
        _backends[config.app] = config.backend_class(config.backend_url, **config.backend_kwargs)
    return _backends[config.app]

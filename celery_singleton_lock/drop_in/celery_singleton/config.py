"""The settings of celery-singleton."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from kombu.utils.imports import symbol_by_name

from ...errors import ConfigurationError
from .util import DEFAULT_PREFIX

if TYPE_CHECKING:
    from celery import Celery


class Config:
    """Reads each setting when it is asked for, since an app may be configured late."""

    def __init__(self, app: Celery) -> None:
        self.app = app

    @property
    def key_prefix(self) -> Any:
        return self.app.conf.get("singleton_key_prefix", DEFAULT_PREFIX)

    @property
    def backend_class(self) -> Any:
        """For a path to one of celery-singleton's own classes it gives the one here, so the setting
        can stay as it is, and celery-singleton need not be installed."""
        named = (
            self.app.conf.get("singleton_backend_class") or f"{__package__}.backends.RedisBackend"
        )
        if not isinstance(named, str):
            return named
        try:
            return symbol_by_name(re.sub(r"^celery_singleton(?=\.)", __package__, named))
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigurationError(
                f"cannot load singleton_backend_class, {named!r}: {error}"
            ) from error

    @property
    def backend_kwargs(self) -> Any:
        return self.app.conf.get("singleton_backend_kwargs") or {}

    @property
    def backend_url(self) -> Any:
        """The setting, else the result backend, else the broker. As in celery-singleton, a result
        backend counts only with ``redis://``, and not with ``rediss://``."""
        conf = self.app.conf
        if (url := conf.get("singleton_backend_url")) is not None:
            return url
        is_redis = str(conf.get("result_backend")).startswith("redis://")
        return conf.get("result_backend" if is_redis else "broker_url")

    @property
    def raise_on_duplicate(self) -> Any:
        return self.app.conf.get("singleton_raise_on_duplicate")

    @property
    def lock_expiry(self) -> Any:
        return self.app.conf.get("singleton_lock_expiry")

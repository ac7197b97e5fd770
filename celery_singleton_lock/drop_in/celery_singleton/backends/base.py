"""The parent of a custom backend."""

from __future__ import annotations

from abc import ABC, abstractmethod


class BaseBackend(ABC):
    """It is made with the backend's URL and ``singleton_backend_kwargs``. ``lock`` is a key."""

    @abstractmethod
    def lock(self, lock: str, task_id: str, expiry: int | None = None) -> bool:
        """Sets the key to the task id, for ``expiry`` seconds or for ever. False if it was set."""

    @abstractmethod
    def unlock(self, lock: str) -> None:
        """Deletes the key."""

    @abstractmethod
    def get(self, lock: str) -> str | None:
        """The task id that the key is set to, if it is set."""

    @abstractmethod
    def clear(self, key_prefix: str) -> None:
        """Deletes every key that starts so."""

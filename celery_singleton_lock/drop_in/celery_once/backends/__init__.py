"""Where the keys are kept. A custom backend is any class with these two classes' constructor,
``raise_or_lock`` and ``clear_lock``."""

from .file import File
from .redis import Redis

__all__ = ["File", "Redis"]

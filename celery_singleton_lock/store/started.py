"""Tells the main process whether a redelivered message had started, so that it does not expire."""

from __future__ import annotations

from .message import Message
from .store import Store


def had_started(store: Store, message: Message) -> bool:
    """Whether an earlier delivery has started the body, which still runs or was cut off."""
    encoded = message.encoded(store.settings)
    return bool(store.run("had_started", [message.record], {}, message=encoded)["started"])

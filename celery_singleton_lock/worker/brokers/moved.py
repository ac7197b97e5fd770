from .rabbitmq.moved import was_moved

__all__ = ["was_moved"]

"""The ``control`` functions and the ``celery singleton`` commands that are built on them."""

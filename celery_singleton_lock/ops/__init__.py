"""For the person on call: what is going on (``status``), in ``words``, and the ``doctor``."""
